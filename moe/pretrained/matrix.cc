#include "moe/pretrained/matrix.h"

#include <cstdint>
#include <numeric>
#include <optional>
#include <span>

#include "moe/base/status.h"
#include "moe/formats/affine_layout.h"
#include "moe/formats/codebooks.h"
#include "moe/formats/nvfp4_layout.h"
#include "moe/io/element_type.h"
#include "moe/io/plain_rows.h"
#include "moe/pretrained/fetched_rows.h"

namespace moe::pretrained {
namespace {

// The largest group within which no scale changes, if a format can have it.
std::optional<int> ScaleGroup(const Matrix& matrix) {
  const int64_t tile = matrix.tile.cols;
  constexpr int64_t kLargest = Format::kLargestScaleGroup;
  const int64_t group = tile <= kLargest ? tile : std::gcd(tile, kLargest);
  if (group % Format::kScaleGroupMultiple != 0) return std::nullopt;
  return group;
}

std::optional<Format> FormatOfIntegers(const Matrix& matrix) {
  const ElementType type = matrix.scales.tensor.type;
  if (!matrix.offsets && !matrix.zero_points && matrix.bits == 4)
    return Format::FromName("int4_grouped");
  // The other formats have no room for all the bits of an f32 scale.
  if (SizeOf(type) > 2) return std::nullopt;
  if (!matrix.offsets)
    return AffineLayout{AffineHeader::kZeroPoint, matrix.bits}.ToFormat();
  if (type != ElementType::kF16)
    return AffineLayout{AffineHeader::kBF16Pair, matrix.bits}.ToFormat();
  if (matrix.factor != 1) return std::nullopt;
  return AffineLayout{AffineHeader::kF16Pair, matrix.bits}.ToFormat();
}

Format FormatOfFp4(const Matrix& matrix) {
  const ElementType type = matrix.scales.tensor.type;
  if (type == ElementType::kF8E4M3 && matrix.cols % Nvfp4Layout::kGroup == 0)
    return *Format::FromName("nvfp4");
  const bool mx = type == ElementType::kF8E8M0 && matrix.factor == 1;
  return mx ? *Format::FromName("mxfp4") : Format();
}

// Calls body(block, tile) for the blocks of `group` weights in a row.
template <typename Body>
void ForEachBlock(const Matrix& matrix, int64_t group, const Body& body) {
  if (group == matrix.tile.cols) {
    for (int64_t i = 0; i < matrix.scales.cols; ++i) body(i, i);
    return;
  }
  for (int64_t i = 0; i * group < matrix.cols; ++i)
    body(i, i * group / matrix.tile.cols);
}

absl::Status ReadWords(const Matrix& matrix, Rows wanted, const Format& format,
                       uint32_t* words, GridCache& cache, Arena& scratch) {
  const Grid& grid = matrix.elements;
  if (format == matrix.words_format)
    return grid.Read(wanted, grid.row_bytes(), words, cache, scratch);
  if (format != Format())
    return grid.tensor.Error("has another scale group than its neighbours");
  const Arena::Scope scope(scratch);
  const auto stored = scratch.Allocate<uint32_t>(wanted.count * grid.cols);
  MOE_RETURN_IF_ERROR(
      grid.Read(wanted, grid.row_bytes(), stored.data(), cache, scratch));
  for (int64_t i = 0; i < wanted.count; ++i) {
    const std::span row(reinterpret_cast<float*>(words) + i * matrix.cols,
                        matrix.cols);
    matrix.words_format.Decode(&stored[i * grid.cols], row);
    for (float& value : row) value *= matrix.factor;
  }
  return absl::OkStatus();
}

}  // namespace

Matrix Matrix::InStack(int64_t index) const {
  Matrix matrix = *this;
  matrix.elements.index = matrix.scales.index = index;
  for (std::optional<Grid>* grid : {&matrix.zero_points, &matrix.offsets,
                                    &matrix.whole_scale, &matrix.groups}) {
    if (*grid) (*grid)->index = index;
  }
  return matrix;
}

void Matrix::ReadAhead() const {
  elements.ReadAhead();
  scales.ReadAhead();
  for (const std::optional<Grid>* grid : {&zero_points, &offsets}) {
    if (*grid) (*grid)->ReadAhead();
  }
}

Format Matrix::ExactFormat() const {
  if (encoding == Encoding::kWords)
    return factor == 1 ? words_format : Format();
  if (encoding == Encoding::kFloats) {
    const Format stored = FormatFor(elements.tensor.type).value_or(Format());
    // Halving a small f16 would round it.
    return factor != 1 && stored.scalar() == Scalar::kF16 ? Format() : stored;
  }
  if (encoding == Encoding::kE2M1) return FormatOfFp4(*this);
  const std::optional<int> group = ScaleGroup(*this);
  std::optional<Format> format = encoding == Encoding::kE4M3
                                     ? Format::FromName("fp8")
                                     : FormatOfIntegers(*this);
  if (!group || !format || scattered) return {};
  format->scale_group = *group;
  return *format;
}

absl::Status Matrix::Read(Rows wanted, const Format& format, uint32_t* words,
                          GridCache& cache, Arena& scratch) const {
  if (encoding == Encoding::kWords)
    return ReadWords(*this, wanted, format, words, cache, scratch);
  const int64_t row_words = format.RowWords(cols);
  if (encoding == Encoding::kFloats && factor == 1 &&
      ElementTypeFor(format) == elements.tensor.type && !format.quantized()) {
    return elements.Read(wanted, row_words * int64_t{sizeof *words}, words,
                         cache, scratch);
  }
  const Arena::Scope scope(scratch);
  FetchedRows fetched(*this, wanted, cache, scratch);
  MOE_RETURN_IF_ERROR(fetched.Fetch());
  const std::span<float> floats = scratch.Allocate<float>(cols);
  const std::span<uint32_t> headers = scratch.Allocate<uint32_t>(cols);
  const std::optional<AffineLayout> affine = AffineLayout::Of(format);
  const int64_t group =
      encoding == Encoding::kE2M1 ? kMxfp4Group : format.scale_group;
  for (int64_t i = 0; i < wanted.count; ++i, words += row_words) {
    if (!format.quantized()) {
      fetched.Values(i, floats);
      format.Encode(floats, words);
      continue;
    }
    const float* row_scales = fetched.Scales(i);
    if (affine) {
      ForEachBlock(*this, group, [&](int64_t block, int64_t at) {
        headers[block] =
            offsets ? affine->Pair({row_scales[at], fetched.Offset(i, at)})
                    : AffineLayout::WithZeroPoint(row_scales[at],
                                                  fetched.ZeroPoint(i, at));
      });
      ImportAffine(format, cols, headers.data(), fetched.Elements(i), words);
    } else if (fetched.has_two_levels()) {
      ImportNvfp4(cols, fetched.Elements(i), fetched.ScaleBytes(i),
                  fetched.whole_scale(), words);
    } else {
      ForEachBlock(*this, group, [&](int64_t block, int64_t at) {
        floats[block] = row_scales[at];
      });
      format.Import(cols, fetched.Elements(i), floats.data(), words);
    }
  }
  return absl::OkStatus();
}

}  // namespace moe::pretrained

#include "moe/pretrained/matrix.h"

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <optional>
#include <span>

#include "moe/base/status.h"
#include "moe/formats/codebooks.h"
#include "moe/formats/minifloat.h"
#include "moe/io/element_type.h"
#include "moe/io/plain_rows.h"

namespace moe::pretrained {
namespace {

constexpr int kNibblesPerWord = 8;

// Bytes stand for powers of two, whatever their type is called.
ElementType ScaleType(const Grid& scales) {
  return scales.tensor.type == ElementType::kU8 ? ElementType::kF8E8M0
                                                : scales.tensor.type;
}

// The largest group within which no scale changes, if a format can have it.
std::optional<int> ScaleGroup(const Matrix& matrix) {
  const int64_t tile = matrix.tile.cols;
  constexpr int64_t kLargest = Format::kLargestScaleGroup;
  const int64_t group = tile <= kLargest ? tile : std::gcd(tile, kLargest);
  if (group % Format::kScaleGroupMultiple != 0) return std::nullopt;
  return group;
}

float ValueOfNibble(Encoding encoding, int nibble) {
  if (encoding == Encoding::kInt4) return static_cast<float>(nibble - 8);
  return E2M1::ToFloat(nibble);
}

// Some rows of a matrix, fetched from the file.
class Fetched {
 public:
  Fetched(const Matrix& matrix, Rows rows) : matrix_(matrix), rows_(rows) {}

  absl::Status Fetch(GridCache& cache, Arena& scratch) {
    MOE_ASSIGN_OR_RETURN(elements_,
                         Bytes(matrix_.elements, rows_, cache, scratch));
    if (matrix_.encoding == Encoding::kFloats) return absl::OkStatus();
    const Rows tiles = Covering(matrix_.tile.rows);
    MOE_ASSIGN_OR_RETURN(const uint8_t* stored,
                         Bytes(matrix_.scales, tiles, cache, scratch));
    scales_ = scratch.Allocate<float>(tiles.count * matrix_.scales.cols);
    ToFloats(ScaleType(matrix_.scales), stored, scales_);
    if (matrix_.factor != 1) {
      for (float& scale : scales_) scale *= matrix_.factor;
    }
    if (matrix_.zero_points) {
      MOE_ASSIGN_OR_RETURN(
          zero_points_, Bytes(*matrix_.zero_points, Covering(kNibblesPerWord),
                              cache, scratch));
    }
    return absl::OkStatus();
  }

  const uint8_t* Elements(int64_t i) const {
    return elements_ + i * matrix_.elements.row_bytes();
  }

  // One for each tile of row i.
  const float* Scales(int64_t i) const {
    const int64_t height = matrix_.tile.rows;
    return &scales_[(rows_[i] / height - rows_.first / height) *
                    matrix_.scales.cols];
  }

  void Values(int64_t i, std::span<float> values) const {
    const Encoding encoding = matrix_.encoding;
    if (encoding == Encoding::kFloats || encoding == Encoding::kE4M3) {
      ToFloats(matrix_.elements.tensor.type, Elements(i), values);
    } else {
      for (int64_t col = 0; col < matrix_.cols; ++col) {
        values[col] = ValueOfNibble(
            encoding, (Elements(i)[col / 2] >> (col % 2 * 4)) & 0xF);
      }
    }
    if (encoding == Encoding::kFloats) {
      for (float& value : values) value *= matrix_.factor;
      return;
    }
    for (int64_t tile = 0; tile < matrix_.scales.cols; ++tile) {
      const float zero = ZeroPoint(i, tile);
      const float scale = Scales(i)[tile];
      const int64_t end =
          std::min(matrix_.cols, (tile + 1) * matrix_.tile.cols);
      for (int64_t col = tile * matrix_.tile.cols; col < end; ++col) {
        values[col] = (values[col] - zero) * scale;
      }
    }
  }

 private:
  static absl::StatusOr<const uint8_t*> Bytes(const Grid& grid, Rows rows,
                                              GridCache& cache,
                                              Arena& scratch) {
    uint8_t* bytes =
        scratch.Allocate<uint8_t>(rows.count * grid.row_bytes()).data();
    MOE_RETURN_IF_ERROR(
        grid.Read(rows, grid.row_bytes(), bytes, cache, scratch));
    return bytes;
  }

  // The rows of a grid that has one for every `height` of ours.
  Rows Covering(int64_t height) const {
    const int64_t first = rows_.first / height;
    return {first, rows_[rows_.count - 1] / height - first + 1};
  }

  float ZeroPoint(int64_t i, int64_t tile) const {
    if (zero_points_ == nullptr) return 0;
    const int64_t row =
        rows_[i] / kNibblesPerWord - rows_.first / kNibblesPerWord;
    const uint32_t word = reinterpret_cast<const uint32_t*>(
        zero_points_)[row * matrix_.scales.cols + tile];
    return ValueOfNibble(
        Encoding::kInt4,
        static_cast<int>(word >> (rows_[i] % kNibblesPerWord * 4)) & 0xF);
  }

  const Matrix& matrix_;
  Rows rows_;
  const uint8_t* elements_ = nullptr;
  std::span<float> scales_;
  const uint8_t* zero_points_ = nullptr;
};

}  // namespace

Format Matrix::ExactFormat() const {
  if (encoding == Encoding::kFloats) {
    const Format stored = FormatFor(elements.tensor.type).value_or(Format());
    // Halving a small f16 would round it.
    return factor != 1 && stored.scalar() == Scalar::kF16 ? Format() : stored;
  }
  if (encoding == Encoding::kE2M1) {
    const bool mx = tile.cols == kMxfp4Group && factor == 1 &&
                    ScaleType(scales) == ElementType::kF8E8M0;
    return mx ? *Format::FromName("mxfp4") : Format();
  }
  const std::optional<int> group = ScaleGroup(*this);
  if (!group || zero_points) return {};
  Format format =
      *Format::FromName(encoding == Encoding::kE4M3 ? "fp8" : "int4_grouped");
  format.scale_group = *group;
  return format;
}

absl::Status Matrix::Read(Rows rows, const Format& format, uint32_t* words,
                          GridCache& cache, Arena& scratch) const {
  const int64_t row_words = format.RowWords(cols);
  if (encoding == Encoding::kFloats && factor == 1 &&
      ElementTypeFor(format) == elements.tensor.type && !format.quantized()) {
    return elements.Read(rows, row_words * int64_t{sizeof *words}, words, cache,
                         scratch);
  }
  const Arena::Scope scope(scratch);
  Fetched fetched(*this, rows);
  MOE_RETURN_IF_ERROR(fetched.Fetch(cache, scratch));
  const std::span<float> floats = scratch.Allocate<float>(cols);
  const int64_t group =
      encoding == Encoding::kE2M1 ? kMxfp4Group : format.scale_group;
  for (int64_t i = 0; i < rows.count; ++i, words += row_words) {
    if (!format.quantized()) {
      fetched.Values(i, floats);
      format.Encode(floats, words);
      continue;
    }
    const float* row_scales = fetched.Scales(i);
    if (group != tile.cols) {
      for (int64_t g = 0; g * group < cols; ++g) {
        floats[g] = row_scales[g * group / tile.cols];
      }
      row_scales = floats.data();
    }
    format.Import(cols, fetched.Elements(i), row_scales, words);
  }
  return absl::OkStatus();
}

}  // namespace moe::pretrained

#include "moe/pretrained/fetched_rows.h"

#include <algorithm>
#include <cstdint>
#include <span>

#include "moe/base/status.h"
#include "moe/formats/minifloat.h"
#include "moe/io/element_type.h"

namespace moe::pretrained {
namespace {

constexpr int kNibblesPerWord = 8;

int64_t AwqPlace(int64_t row) {
  return row % kNibblesPerWord / 2 + row % 2 * 4;
}

// Exchanges the quarters that lie off the diagonal, in squares of twice
// kDistance nibbles.
template <int kDistance, uint32_t kMask>
void SwapCorners(uint32_t* words) {
#pragma GCC unroll 8
  for (int i = 0; i < kNibblesPerWord; ++i) {
    if ((i & kDistance) != 0) continue;
    const uint32_t differing =
        (words[i] >> 4 * kDistance ^ words[i + kDistance]) & kMask;
    words[i] ^= differing << 4 * kDistance;
    words[i + kDistance] ^= differing;
  }
}

// Nibble j of word i becomes nibble i of word j.
void TransposeNibbles(uint32_t* words) {
  SwapCorners<4, 0x0000FFFF>(words);
  SwapCorners<2, 0x00FF00FF>(words);
  SwapCorners<1, 0x0F0F0F0F>(words);
}

}  // namespace

absl::Status FetchedRows::Fetch() {
  MOE_RETURN_IF_ERROR(matrix_.packing == Packing::kAwq ? FetchAwqElements()
                                                       : FetchElements());
  if (matrix_.encoding == Encoding::kFloats) return absl::OkStatus();
  MOE_RETURN_IF_ERROR(FetchScales());
  return FetchGroups();
}

absl::StatusOr<uint8_t*> FetchedRows::Bytes(const Grid& grid, Rows rows) const {
  uint8_t* bytes =
      scratch_.Allocate<uint8_t>(rows.count * grid.row_bytes()).data();
  MOE_RETURN_IF_ERROR(
      grid.Read(rows, grid.row_bytes(), bytes, cache_, scratch_));
  return bytes;
}

// Of the tiles that cover the rows.
float* FetchedRows::Floats(const Grid& grid, const uint8_t* bytes) const {
  const std::span<float> floats =
      scratch_.Allocate<float>(Covering(matrix_.tile.rows).count * grid.cols);
  ToFloats(grid.tensor.type, bytes, floats);
  if (matrix_.factor != 1 && !has_two_levels()) {
    for (float& value : floats) value *= matrix_.factor;
  }
  return floats.data();
}

absl::Status FetchedRows::FetchElements() {
  MOE_ASSIGN_OR_RETURN(uint8_t* const bytes, Bytes(matrix_.elements, rows_));
  elements_ = bytes;
  stride_ = matrix_.elements.row_bytes();
  if (matrix_.packing == Packing::kSignedBytes) {
    for (uint8_t& byte : std::span(bytes, rows_.count * stride_)) byte ^= 0x80;
  }
  return absl::OkStatus();
}

absl::Status FetchedRows::FetchAwqElements() {
  const Rows covering = Covering(kNibblesPerWord);
  const int64_t words = CeilDiv(matrix_.cols, kNibblesPerWord);
  const int64_t padded = words * kNibblesPerWord;
  uint32_t* stored =
      scratch_.Allocate<uint32_t>(covering.count * padded).data();
  MOE_RETURN_IF_ERROR(
      matrix_.elements.Read(covering, padded * 4, stored, cache_, scratch_));
  for (int64_t i = 0; i < covering.count * words; ++i)
    TransposeNibbles(stored + i * kNibblesPerWord);
  uint32_t* codes = scratch_.Allocate<uint32_t>(rows_.count * words).data();
  for (int64_t i = 0; i < rows_.count; ++i) {
    const uint32_t* from =
        stored + (rows_[i] / kNibblesPerWord - covering.first) * padded +
        AwqPlace(rows_[i]);
    for (int64_t word = 0; word < words; ++word)
      codes[i * words + word] = from[word * kNibblesPerWord];
  }
  elements_ = reinterpret_cast<const uint8_t*>(codes);
  stride_ = words * 4;
  return absl::OkStatus();
}

absl::Status FetchedRows::FetchScales() {
  const Rows tiles = Covering(matrix_.tile.rows);
  MOE_ASSIGN_OR_RETURN(scale_bytes_, Bytes(matrix_.scales, tiles));
  scales_ = Floats(matrix_.scales, scale_bytes_);
  if (matrix_.offsets) {
    MOE_ASSIGN_OR_RETURN(const uint8_t* bytes, Bytes(*matrix_.offsets, tiles));
    offsets_ = Floats(*matrix_.offsets, bytes);
  }
  if (matrix_.zero_points) {
    MOE_ASSIGN_OR_RETURN(
        const uint8_t* bytes,
        Bytes(*matrix_.zero_points, Covering(32 / matrix_.bits)));
    zero_points_ = reinterpret_cast<const uint32_t*>(bytes);
  }
  if (matrix_.whole_scale) {
    MOE_RETURN_IF_ERROR(matrix_.whole_scale->Read(
        {0, 1}, sizeof whole_scale_, &whole_scale_, cache_, scratch_));
    if (matrix_.whole_scale_divides) whole_scale_ = 1 / whole_scale_;
  }
  if (has_two_levels()) whole_scale_ *= matrix_.factor;
  return absl::OkStatus();
}

absl::Status FetchedRows::FetchGroups() {
  if (!matrix_.groups) return absl::OkStatus();
  MOE_ASSIGN_OR_RETURN(const uint8_t* bytes, Bytes(*matrix_.groups, {0, 1}));
  groups_ = reinterpret_cast<const int32_t*>(bytes);
  const int64_t count = matrix_.scales.cols;
  for (int64_t tile = 0, col = 0; tile < count; ++tile) {
    for (; col < std::min(matrix_.cols, (tile + 1) * matrix_.tile.cols);
         ++col) {
      const int64_t group = groups_[col];
      if (matrix_.scattered ? group >= 0 && group < count : group == tile)
        continue;
      return matrix_.groups->tensor.Error(absl::StrCat(
          "puts column ", col, " in group ", group,
          matrix_.scattered
              ? absl::StrCat(", but there are ", count, " groups")
              : absl::StrCat(", but without desc_act it must be in ", tile)));
    }
  }
  return absl::OkStatus();
}

Rows FetchedRows::Covering(int64_t height) const {
  const int64_t first = rows_.first / height;
  return {first, rows_[rows_.count - 1] / height - first + 1};
}

int64_t FetchedRows::FirstTile(int64_t i) const {
  const int64_t height = matrix_.tile.rows;
  // Most tiles are one row high, and this is asked for each.
  if (height == 1) return i * rows_.step * matrix_.scales.cols;
  return (rows_[i] / height - rows_.first / height) * matrix_.scales.cols;
}

uint32_t FetchedRows::ZeroPoint(int64_t i, int64_t tile) const {
  const int bits = matrix_.bits;
  if (zero_points_ == nullptr) return 1U << (bits - 1);
  const int64_t bit = rows_[i] * bits;
  const uint32_t word =
      zero_points_[(bit / 32 - rows_.first * bits / 32) * matrix_.scales.cols +
                   tile];
  const int64_t shift =
      matrix_.packing == Packing::kAwq ? AwqPlace(rows_[i]) * bits : bit % 32;
  return ((word >> shift) + (matrix_.zero_points_lack_one ? 1 : 0)) &
         ((1U << bits) - 1);
}

uint32_t FetchedRows::Code(int64_t i, int64_t col) const {
  const int bits = matrix_.bits;
  const int64_t bit = col * bits;
  const uint8_t* bytes = Elements(i);
  const uint32_t both = bytes[bit / 8] | bytes[(bit + bits - 1) / 8] << 8;
  return both >> bit % 8 & ((1U << bits) - 1);
}

void FetchedRows::Values(int64_t i, std::span<float> values) const {
  const Encoding encoding = matrix_.encoding;
  if (encoding == Encoding::kFloats) {
    ToFloats(matrix_.elements.tensor.type, Elements(i), values);
    for (float& value : values) value *= matrix_.factor;
    return;
  }
  if (encoding == Encoding::kE4M3)
    ToFloats(ElementType::kF8E4M3, Elements(i), values);
  const float* scales = Scales(i);
  const auto value_at = [&](int64_t col, int64_t tile) {
    if (encoding == Encoding::kE4M3) return values[col] * scales[tile];
    if (encoding == Encoding::kE2M1)
      return E2M1::ToFloat(Code(i, col)) * scales[tile] * whole_scale_;
    const auto code = static_cast<float>(Code(i, col));
    if (offsets_ != nullptr) return code * scales[tile] + Offset(i, tile);
    return (code - static_cast<float>(ZeroPoint(i, tile))) * scales[tile];
  };
  for (int64_t tile = 0, col = 0; tile < matrix_.scales.cols; ++tile) {
    for (; col < std::min(matrix_.cols, (tile + 1) * matrix_.tile.cols); ++col)
      values[col] = value_at(col, groups_ != nullptr ? groups_[col] : tile);
  }
}

}  // namespace moe::pretrained

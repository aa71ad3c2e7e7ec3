#include "moe/formats/format.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>
#include <span>

#include "moe/simd/rows.h"

namespace moe {
namespace {

static_assert(std::endian::native == std::endian::little);

// In the order of Scalar.
constexpr FormatDefinition kFloats[] = {{"f32", {kLongestBlock, 1, 32}},
                                        {"bf16", {kLongestBlock, 2, 16}},
                                        {"f16", {kLongestBlock, 2, 16}}};

// Calls body(first weight, real weights, padded weights, first word).
template <typename Body>
void ForEachBlock(const BlockGeometry& geometry, int64_t cols,
                  const Body& body) {
  for (int64_t first = 0, word = 0; first < cols;
       first += geometry.block_weights) {
    const int64_t real = std::min(geometry.block_weights, cols - first);
    const int64_t padded = RoundUp(real, geometry.granule);
    body(first, real, padded, word);
    word += geometry.Words(padded);
  }
}

void Narrow(const float* from, Scalar type, uint32_t* to, int64_t count) {
  if (type == Scalar::kF16)
    return FloatToHalf(from, reinterpret_cast<uint16_t*>(to), count);
  ConvertRow(DType::kF32, from,
             type == Scalar::kF32 ? DType::kF32 : DType::kBF16, to, count);
}

}  // namespace

BlockParts<uint32_t> Band::Open(int64_t row, float* copy) const {
  std::fill(std::copy_n(values.Row(row), values.cols, copy), copy + padded,
            0.0F);
  std::fill_n(words + row * row_words, geometry.Words(padded), 0);
  return PartsOf(geometry, padded, words + row * row_words);
}

Format Format::Of(Scalar scalar) {
  Format format;
  format.scalar_ = scalar;
  return format;
}

const FormatDefinition& Format::definition() const {
  return quantized() ? *definition_ : kFloats[static_cast<int>(scalar_)];
}

bool Format::operator==(const Format& other) const {
  return name() == other.name() &&
         geometry().block_weights == other.geometry().block_weights;
}

bool Format::can_encode() const {
  return !quantized() || definition_->encode != nullptr ||
         definition_->encode_band != nullptr;
}

BlockGeometry Format::geometry() const {
  BlockGeometry geometry = definition().geometry;
  if (geometry.block_weights == 0) geometry.block_weights = scale_group;
  return geometry;
}

int64_t Format::RowWords(int64_t cols) const {
  const BlockGeometry blocks = geometry();
  const int64_t rest = RoundUp(cols % blocks.block_weights, blocks.granule);
  return cols / blocks.block_weights * blocks.Words(blocks.block_weights) +
         (rest == 0 ? 0 : blocks.Words(rest));
}

void Format::EncodeRows(std::span<const float> values, int64_t cols,
                        uint32_t* words) const {
  const int64_t rows = std::ssize(values) / cols;
  const int64_t row_words = RowWords(cols);
  if (!quantized()) {
    for (int64_t row = 0; row < rows; ++row, words += row_words) {
      std::memset(words + row_words - 1, 0, sizeof *words);
      Narrow(&values[row * cols], scalar_, words, cols);
    }
    return;
  }
  const BlockGeometry blocks = geometry();
  const int64_t height =
      definition_->encode_band != nullptr ? Band::kMostRows : 1;
  for (int64_t row = 0; row < rows; row += height) {
    ForEachBlock(
        blocks, cols,
        [&](int64_t first, int64_t real, int64_t padded, int64_t word) {
          const Band band = {
              .values = {&values[row * cols + first], DType::kF32,
                         std::min(height, rows - row), real, cols},
              .padded = padded,
              .geometry = blocks,
              .words = words + row * row_words + word,
              .row_words = row_words};
          if (height > 1) return definition_->encode_band(band);
          band.ForEachRow(definition_->encode);
        });
  }
}

void Format::Decode(const uint32_t* words, std::span<float> values) const {
  if (!quantized())
    return Widen(scalar_, words, values.data(), std::ssize(values));
  const BlockGeometry blocks = geometry();
  ForEachBlock(blocks, std::ssize(values),
               [&](int64_t first, int64_t real, int64_t padded, int64_t word) {
                 alignas(64) float decoded[kLongestBlock];
                 definition_->decode(PartsOf(blocks, padded, words + word),
                                     std::span(decoded, padded));
                 std::copy_n(decoded, real, &values[first]);
               });
}

void Format::Import(int64_t cols, const uint8_t* codes, const float* scales,
                    uint32_t* words) const {
  const BlockGeometry blocks = geometry();
  const int64_t per_byte = 8 / blocks.code_bits;
  const int64_t per_scale = definition_->weights_per_scale != 0
                                ? definition_->weights_per_scale
                                : blocks.block_weights;
  const int64_t whole = cols / blocks.block_weights;
  const int64_t stride = blocks.Words(blocks.block_weights);
  definition_->import(whole, blocks.block_weights, codes, scales,
                      PartsOf(blocks, blocks.block_weights, words), stride);

  const int64_t done = whole * blocks.block_weights;
  if (done == cols) return;
  const int64_t rest = cols - done;
  const int64_t padded = RoundUp(rest, blocks.granule);
  const BlockParts<uint32_t> last =
      PartsOf(blocks, padded, words + whole * stride);
  auto* bytes = reinterpret_cast<uint8_t*>(last.codes);
  const int zeros = definition_->published_zeros;
  std::memset(bytes, zeros, padded / per_byte);
  std::memcpy(bytes, codes + done / per_byte, rest / per_byte);
  if (rest % per_byte != 0)
    bytes[rest / per_byte] = (zeros & 0xF0) | (codes[cols / per_byte] & 15);
  definition_->import(1, padded, bytes, scales + done / per_scale, last, 0);
}

}  // namespace moe

#include "moe/formats/format.h"

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <iterator>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "moe/formats/block_codecs.h"
#include "moe/formats/codebooks.h"
#include "moe/simd/quantize.h"
#include "moe/simd/rows.h"

namespace moe {
namespace {

struct Definition {
  std::string_view name;
  BlockGeometry geometry;  // A block of 0 weights stands for `scale_group`.
  const BlockCodec* codec;
};

// In the order of Format::Type.
constexpr Definition kDefinitions[] = {
    {"f32", {kLongestBlock, 1, 1, false, false}, nullptr},
    {"bf16", {kLongestBlock, 2, 2, false, false}, nullptr},
    {"f16", {kLongestBlock, 2, 2, false, false}, nullptr},
    {"int8", {kLongestBlock, kShortestRotation, 4, true, false}, &kInt8Codec},
    {"int4", {kLongestBlock, kShortestRotation, 8, true, true}, &kInt4Codec},
    {"mxfp4", {kLongestBlock, kMxfp4Group, 8, false, true}, &kMxfp4Codec},
    {"fp8", {0, 4, 4, true, false}, &kFp8Codec},
    {"int4_grouped", {0, 8, 8, true, false}, &kInt4GroupedCodec},
};

const Definition& Define(Format::Type type) {
  return kDefinitions[static_cast<size_t>(type)];
}

// Calls body(first weight, real weights, padded weights, parts) for each block.
template <typename Word, typename Body>
void ForEachBlock(const BlockGeometry& geometry, int64_t cols, Word* words,
                  const Body& body) {
  for (int64_t first = 0; first < cols; first += geometry.block_weights) {
    const int64_t real = std::min(geometry.block_weights, cols - first);
    const int64_t padded = RoundUp(real, geometry.granule);
    body(first, real, padded, PartsOf(geometry, padded, words));
    words += geometry.Words(padded);
  }
}

DType FloatType(Format::Type type) {
  return type == Format::Type::kF32 ? DType::kF32 : DType::kBF16;
}

}  // namespace

std::vector<std::string> Format::Names() {
  std::vector<std::string> names;
  for (const Definition& definition : kDefinitions)
    names.emplace_back(definition.name);
  return names;
}

std::optional<Format> Format::FromName(std::string_view name) {
  const auto* found = std::ranges::find(kDefinitions, name, &Definition::name);
  if (found == std::end(kDefinitions)) return std::nullopt;
  return Format{static_cast<Type>(found - std::begin(kDefinitions))};
}

std::string_view Format::name() const { return Define(type).name; }

BlockGeometry Format::geometry() const {
  BlockGeometry geometry = Define(type).geometry;
  if (geometry.block_weights == 0) geometry.block_weights = scale_group;
  return geometry;
}

int64_t Format::RowWords(int64_t cols) const {
  const BlockGeometry blocks = geometry();
  const int64_t rest = RoundUp(cols % blocks.block_weights, blocks.granule);
  return cols / blocks.block_weights * blocks.Words(blocks.block_weights) +
         (rest == 0 ? 0 : blocks.Words(rest));
}

void Format::Encode(std::span<const float> values, uint32_t* words) const {
  const int64_t cols = std::ssize(values);
  if (quantized()) {
    ForEachBlock(geometry(), cols, words,
                 [&](int64_t first, int64_t real, int64_t padded, auto block) {
                   alignas(64) float copy[kLongestBlock];
                   std::fill(std::copy_n(&values[first], real, copy),
                             copy + padded, 0.0F);
                   Define(type).codec->encode(std::span(copy, padded), block);
                 });
    return;
  }
  std::memset(words + RowWords(cols) - 1, 0, sizeof *words);
  if (type == Type::kF16) {
    FloatToHalf(values.data(), reinterpret_cast<uint16_t*>(words), cols);
  } else {
    ConvertRow(DType::kF32, values.data(), FloatType(type), words, cols);
  }
}

void Format::Decode(const uint32_t* words, std::span<float> values) const {
  const int64_t cols = std::ssize(values);
  if (quantized()) {
    ForEachBlock(geometry(), cols, words,
                 [&](int64_t first, int64_t real, int64_t padded, auto block) {
                   alignas(64) float decoded[kLongestBlock];
                   Define(type).codec->decode(block,
                                              std::span(decoded, padded));
                   std::copy_n(decoded, real, &values[first]);
                 });
  } else if (type == Type::kF16) {
    HalfToFloat(reinterpret_cast<const uint16_t*>(words), values.data(), cols);
  } else {
    ConvertRow(FloatType(type), words, DType::kF32, values.data(), cols);
  }
}

void Format::Import(int64_t cols, const uint8_t* codes, const float* scales,
                    uint32_t* words) const {
  const BlockGeometry blocks = geometry();
  const int64_t per_byte = blocks.weights_per_word / 4;
  const int64_t per_scale = type == Type::kMxfp4 ? kMxfp4Group : scale_group;
  const auto adopt = Define(type).codec->adopt;
  const int64_t whole = cols / blocks.block_weights;
  const int64_t stride = blocks.Words(blocks.block_weights);
  adopt(whole, blocks.block_weights, codes, scales,
        PartsOf(blocks, blocks.block_weights, words), stride);

  const int64_t done = whole * blocks.block_weights;
  if (done == cols) return;
  const int64_t rest = cols - done;
  const int64_t padded = RoundUp(rest, blocks.granule);
  const BlockParts<uint32_t> last =
      PartsOf(blocks, padded, words + whole * stride);
  auto* bytes = reinterpret_cast<uint8_t*>(last.codes);
  const int zeros = type == Type::kInt4Grouped ? 0x88 : 0;
  std::memset(bytes, zeros, padded / per_byte);
  std::memcpy(bytes, codes + done / per_byte, rest / per_byte);
  if (rest % per_byte != 0)
    bytes[rest / per_byte] = (zeros & 0xF0) | (codes[cols / per_byte] & 15);
  adopt(1, padded, bytes, scales + done / per_scale, last, 0);
}

}  // namespace moe

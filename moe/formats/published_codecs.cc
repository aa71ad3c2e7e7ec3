// The formats that checkpoints are published in: mxfp4, fp8 and int4_grouped.
// Their codes are kept, reordered within a word to suit the vector decoders.

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <span>

#include "moe/base/tensor.h"
#include "moe/formats/block_codecs.h"
#include "moe/formats/code_order.h"
#include "moe/formats/codebooks.h"
#include "moe/formats/minifloat.h"
#include "moe/simd/quantize.h"

namespace moe {
namespace {

// Fills words in the published order from code_of(weight's index).
template <int kBits, typename CodeOf>
void PackCodes(int64_t weights, uint32_t* words, const CodeOf& code_of) {
  constexpr int kPerWord = 32 / kBits;
  uint8_t codes[kLongestBlock];
  for (int64_t i = 0; i < weights; ++i)
    codes[i] = static_cast<uint8_t>(code_of(i));
  for (int64_t i = 0; i < weights / kPerWord; ++i) {
    words[i] = 0;
    for (int j = 0; j < kPerWord; ++j)
      words[i] |= uint32_t{codes[i * kPerWord + j]} << (kBits * j);
  }
}

float Reciprocal(float scale) { return std::isnormal(scale) ? 1 / scale : 0; }

// For the formats whose header is one scale.
template <const CodeOrder& kOrder, int kWeightsPerWord>
void ImportScaled(int64_t count, int64_t weights, const void* codes,
                  const float* scales, BlockParts<uint32_t> first,
                  int64_t stride) {
  kOrder.FromPublished(codes, count, weights / kWeightsPerWord, first.codes,
                       stride);
  for (int64_t i = 0; i < count; ++i)
    first.scale[i * stride] = std::bit_cast<uint32_t>(scales[i]);
}

constexpr auto kImportFp8 = ImportScaled<kFp8Order, 4>;
constexpr auto kImportInt4Grouped = ImportScaled<kInt4GroupedOrder, 8>;

void EncodeFp8(std::span<float> values, BlockParts<uint32_t> block) {
  const float scale = LargestMagnitude(values) / E4M3::ToFloat(0x7E);
  const float factor = Reciprocal(scale);
  PackCodes<8>(std::ssize(values), block.codes,
               [&](int64_t i) { return E4M3::FromFloat(values[i] * factor); });
  kImportFp8(1, std::ssize(values), block.codes, &scale, block, 0);
}

void EncodeInt4Grouped(std::span<float> values, BlockParts<uint32_t> block) {
  const float scale = LargestMagnitude(values) / 7;
  int8_t codes[kLongestBlock];
  RoundToInt8(values, scale, codes);
  PackCodes<4>(std::ssize(values), block.codes,
               [&](int64_t i) { return codes[i] + 8; });
  kImportInt4Grouped(1, std::ssize(values), block.codes, &scale, block, 0);
}

// An E8M0 exponent is the exponent field of the f32 power of two.
uint8_t ExponentOf(float value) {
  return static_cast<uint8_t>(std::bit_cast<uint32_t>(value) >> 23);
}

// A kernel's time grows with the spread of a block's exponents, so a group of
// zeros takes the largest, as do the spare bytes.
void StoreExponents(int64_t groups, const float* scales, const uint32_t* codes,
                    uint8_t* exponents) {
  const auto is_zero = [&](int64_t group) {
    uint64_t halves[2];
    std::memcpy(halves, codes + group * (kMxfp4Group / 8), sizeof halves);
    return ((halves[0] | halves[1]) & 0x7777777777777777) == 0 &&
           std::isfinite(scales[group]);
  };
  // A group's first word nearly always shows that it is not zero.
  bool plain = groups % 4 == 0;
  for (int64_t group = 0; group < groups; ++group) {
    exponents[group] = ExponentOf(scales[group]);
    if ((codes[group * (kMxfp4Group / 8)] & 0x77777777) == 0) [[unlikely]]
      plain = plain && !is_zero(group);
  }
  if (plain) return;
  uint8_t largest = 0;
  for (int64_t group = 0; group < groups; ++group) {
    if (!is_zero(group)) largest = std::max(largest, exponents[group]);
  }
  for (int64_t group = 0; group < RoundUp(groups, 4); ++group) {
    if (group >= groups || is_zero(group)) exponents[group] = largest;
  }
}

void ImportMxfp4(int64_t count, int64_t weights, const void* codes,
                 const float* scales, BlockParts<uint32_t> first,
                 int64_t stride) {
  kMxfp4Order.FromPublished(codes, count, weights / 8, first.codes, stride);
  const int64_t groups = weights / kMxfp4Group;
  for (int64_t i = 0; i < count; ++i) {
    StoreExponents(groups, scales + i * groups, first.codes + i * stride,
                   reinterpret_cast<uint8_t*>(first.side + i * stride));
  }
}

// The OCP rule: a group's largest weight has E2M1's largest exponent, 2.
void EncodeMxfp4(std::span<float> values, BlockParts<uint32_t> block) {
  float scales[kLongestBlock / kMxfp4Group];
  for (size_t group = 0; group < values.size() / kMxfp4Group; ++group) {
    const std::span<float> members =
        values.subspan(group * kMxfp4Group, kMxfp4Group);
    const float largest = LargestMagnitude(members);
    const uint32_t exponent = std::max(ExponentOf(largest) - 2, 0);
    scales[group] =
        std::isfinite(largest) ? std::bit_cast<float>(exponent << 23) : NAN;
    const float factor = Reciprocal(scales[group]);
    for (float& value : members) value *= factor;
  }
  PackCodes<4>(std::ssize(values), block.codes,
               [&](int64_t i) { return E2M1::FromFloat(values[i]); });
  ImportMxfp4(1, std::ssize(values), block.codes, scales, block, 0);
}

// A CPU mispredicts the branches of E2M1::ToFloat, and a table has none.
struct TabledMxfp4Layout : Mxfp4Layout {
  static constexpr std::array<float, 16> kValues = [] {
    std::array<float, 16> values{};
    for (uint32_t code = 0; code < values.size(); ++code)
      values[code] = E2M1::ToFloat(code);
    return values;
  }();
  static float Code(Block block, int i) { return kValues[Nibble(block, i)]; }
};

}  // namespace

const BlockCodec kMxfp4Codec = {
    EncodeMxfp4, DecodeBlock<TabledMxfp4Layout, kMxfp4Group>, ImportMxfp4};
const BlockCodec kFp8Codec = {EncodeFp8, DecodeBlock<Fp8Layout, 4>, kImportFp8};
const BlockCodec kInt4GroupedCodec = {
    EncodeInt4Grouped, DecodeBlock<Int4GroupedLayout, 8>, kImportInt4Grouped};

}  // namespace moe

// The formats that checkpoints are published in: mxfp4, fp8 and int4_grouped.
// Their codes are kept, reordered within a word to suit the vector decoders.

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <span>
#include <type_traits>

#include "moe/base/tensor.h"
#include "moe/formats/block_codecs.h"
#include "moe/formats/codebooks.h"
#include "moe/formats/minifloat.h"
#include "moe/simd/quantize.h"

namespace moe {
namespace {

// Exchanges the bits of `mask` with those `distance` higher.
constexpr uint32_t SwapBits(uint32_t word, uint32_t mask, int distance) {
  const uint32_t differing = (word ^ word >> distance) & mask;
  return word ^ differing ^ differing << distance;
}

constexpr uint32_t SwapMiddleBytes(uint32_t word) {
  return SwapBits(word, 0x0000FF00, 8);
}

// Nibbles 0 to 3 go to the low halves of the bytes, 4 to 7 to the high halves.
constexpr uint32_t SpreadNibbles(uint32_t word) {
  return SwapBits(SwapMiddleBytes(word), 0x00F000F0, 4);
}
constexpr uint32_t CollectNibbles(uint32_t word) {
  return SwapMiddleBytes(SwapBits(word, 0x00F000F0, 4));
}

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

void AdoptFp8(int64_t weights, const float* scales,
              BlockParts<uint32_t> block) {
  *block.scale = std::bit_cast<uint32_t>(*scales);
  for (int64_t i = 0; i < weights / 4; ++i)
    block.codes[i] = SwapMiddleBytes(block.codes[i]);
}

void EncodeFp8(std::span<float> values, BlockParts<uint32_t> block) {
  const float scale = LargestMagnitude(values) / E4M3::ToFloat(0x7E);
  const float factor = Reciprocal(scale);
  PackCodes<8>(std::ssize(values), block.codes,
               [&](int64_t i) { return E4M3::FromFloat(values[i] * factor); });
  AdoptFp8(std::ssize(values), &scale, block);
}

void DecodeFp8(BlockParts<const uint32_t> block, std::span<float> values) {
  const auto scale = std::bit_cast<float>(*block.scale);
  for (size_t i = 0; i < values.size(); ++i) {
    values[i] = scale * E4M3::ToFloat(SwapMiddleBytes(block.codes[i / 4]) >>
                                      (8 * (i % 4)));
  }
}

void AdoptInt4Grouped(int64_t weights, const float* scales,
                      BlockParts<uint32_t> block) {
  *block.scale = std::bit_cast<uint32_t>(*scales);
  for (int64_t i = 0; i < weights / 8; ++i) {
    block.codes[i] = SwapMiddleBytes(SpreadNibbles(block.codes[i]));
  }
}

void ImportInt4Grouped(int64_t count, int64_t code_words,
                       const uint8_t* __restrict codes, const float* scales,
                       uint32_t* __restrict words) {
  const auto import_all = [&](auto length) {
    for (int64_t i = 0; i < count; ++i, words += 1 + length) {
      std::memcpy(words + 1, codes + 4 * length * i, 4 * length);
      AdoptInt4Grouped(8 * length, scales + i, {words, nullptr, words + 1});
    }
  };
  // The published group of 32 weights is one vector.
  if (code_words == 4) return import_all(std::integral_constant<int64_t, 4>());
  import_all(code_words);
}

void EncodeInt4Grouped(std::span<float> values, BlockParts<uint32_t> block) {
  const float scale = LargestMagnitude(values) / 7;
  int8_t codes[kLongestBlock];
  RoundToInt8(values, scale, codes);
  PackCodes<4>(std::ssize(values), block.codes,
               [&](int64_t i) { return codes[i] + 8; });
  AdoptInt4Grouped(std::ssize(values), &scale, block);
}

void DecodeInt4Grouped(BlockParts<const uint32_t> block,
                       std::span<float> values) {
  const auto scale = std::bit_cast<float>(*block.scale);
  for (size_t i = 0; i < values.size(); ++i) {
    const uint32_t code =
        CollectNibbles(SwapMiddleBytes(block.codes[i / 8])) >> (4 * (i % 8)) &
        15;
    values[i] = scale * (static_cast<float>(code) - 8);
  }
}

// An E8M0 exponent is the exponent field of the f32 power of two.
uint8_t ExponentOf(float value) {
  return static_cast<uint8_t>(std::bit_cast<uint32_t>(value) >> 23);
}

float PowerOfTwo(int exponent) {
  return exponent == 255 ? NAN : std::ldexp(1.0F, exponent - 127);
}

void AdoptMxfp4(int64_t weights, const float* scales,
                BlockParts<uint32_t> block) {
  constexpr int64_t kWordsPerGroup = kMxfp4Group / 8;
  const int64_t groups = weights / kMxfp4Group;
  const auto matters = [&](int64_t group) {
    if (group >= groups) return false;
    const uint32_t* words = block.codes + group * kWordsPerGroup;
    return ((words[0] | words[1] | words[2] | words[3]) & 0x77777777) != 0 ||
           !std::isfinite(scales[group]);
  };
  uint8_t largest = 0;
  for (int64_t group = 0; group < groups; ++group) {
    if (matters(group)) largest = std::max(largest, ExponentOf(scales[group]));
  }
  // A kernel's time grows with the spread of a block's exponents, so a group
  // of zeros takes the largest.
  auto* exponents = reinterpret_cast<uint8_t*>(block.side);
  for (int64_t group = 0; group < RoundUp(groups, 4); ++group) {
    exponents[group] = matters(group) ? ExponentOf(scales[group]) : largest;
  }
  for (int64_t i = 0; i < weights / 8; ++i)
    block.codes[i] = SpreadNibbles(block.codes[i]);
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
  AdoptMxfp4(std::ssize(values), scales, block);
}

void DecodeMxfp4(BlockParts<const uint32_t> block, std::span<float> values) {
  const auto* exponents = reinterpret_cast<const uint8_t*>(block.side);
  for (size_t first = 0; first < values.size(); first += kMxfp4Group) {
    const float scale = PowerOfTwo(exponents[first / kMxfp4Group]);
    for (size_t i = first; i < first + kMxfp4Group; ++i) {
      values[i] = scale * E2M1::ToFloat(CollectNibbles(block.codes[i / 8]) >>
                                        (4 * (i % 8)));
    }
  }
}

}  // namespace

const BlockCodec kMxfp4Codec = {EncodeMxfp4, DecodeMxfp4, AdoptMxfp4};
const BlockCodec kFp8Codec = {EncodeFp8, DecodeFp8, AdoptFp8};
const BlockCodec kInt4GroupedCodec = {EncodeInt4Grouped, DecodeInt4Grouped,
                                      AdoptInt4Grouped, ImportInt4Grouped};

}  // namespace moe

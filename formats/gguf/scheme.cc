#include "formats/gguf/scheme.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#include "moe/simd/quantize.h"
#include "moe/simd/rows.h"

namespace moe::gguf {
namespace {

constexpr int kMostGroups = 16;
// The bytes of ggml's blocks for one block of any format.
constexpr int kMostBytes = 2 * kLongestBlock;

int Read(const std::byte* block, Field field) {
  return std::to_integer<int>(block[field.byte] >> field.shift) &
         ((1 << field.bits) - 1);
}

int Read(const std::byte* block, Number number) {
  const int bits = Read(block, number.low) | Read(block, number.high)
                                                 << number.low.bits;
  return (number.top_bit_flipped ? bits ^ number.zero : bits) - number.zero;
}

void Write(int value, Field field, std::byte* block) {
  block[field.byte] |=
      static_cast<std::byte>((value & ((1 << field.bits) - 1)) << field.shift);
}

// Writes the nearest integer that fits, and returns it.
float WriteNearest(float value, Number number, std::byte* block) {
  const auto most = static_cast<float>((1 << number.bits()) - 1 - number.zero);
  const float nearest = std::nearbyint(
      std::isnan(value)
          ? 0
          : std::clamp(value, static_cast<float>(-number.zero), most));
  int bits = static_cast<int>(nearest) + number.zero;
  if (number.top_bit_flipped) bits ^= number.zero;
  Write(bits, number.low, block);
  Write(bits >> number.low.bits, number.high, block);
  return nearest;
}

float ReadHalf(const std::byte* at) {
  uint16_t half = 0;
  std::memcpy(&half, at, sizeof half);
  float value = 0;
  HalfToFloat(&half, &value, 1);
  return value;
}

// Returns what was written.
float WriteHalf(float value, std::byte* at) {
  uint16_t half = 0;
  FloatToHalf(&value, &half, 1);
  std::memcpy(at, &half, sizeof half);
  return ReadHalf(at);
}

float ReadFactor(const Scheme& scheme, const std::byte* block) {
  const std::byte* at = block + scheme.factor_byte;
  return scheme.factor_is_exponent
             ? std::ldexp(1.0F, std::to_integer<int>(*at) - 128)
             : ReadHalf(at);
}

// The value that is furthest from zero, or a NaN if there is one.
float Extreme(std::span<const float> values) {
  const float size = LargestMagnitude(values);
  return std::ranges::find(values, size) == values.end() ? -size : size;
}

// The unit that makes `extreme` the furthest from zero that a number can be.
float UnitFor(float extreme, Number number) {
  const int most = (1 << number.bits()) - 1;
  const int half = most / 2;
  if (number.top_bit_flipped) return extreme / static_cast<float>(half);
  return extreme / static_cast<float>(number.zero > 0 ? -number.zero : most);
}

// Rounds a value for each group to an f16 times a number, in place.
void WriteScaled(std::span<float> values, Number (*number)(int), int half_byte,
                 std::byte* block) {
  const float factor =
      WriteHalf(UnitFor(Extreme(values), number(0)), block + half_byte);
  for (int group = 0; group < std::ssize(values); ++group) {
    values[group] = factor * WriteNearest(values[group] * Reciprocal(factor),
                                          number(group), block);
  }
}

int NearestEntry(const int8_t* table, float value) {
  const auto distance = [&](int8_t entry) {
    return std::abs(value - static_cast<float>(entry));
  };
  return static_cast<int>(
      std::ranges::min_element(table, table + 16, {}, distance) - table);
}

// Each group's codes span its values. There is no search for better scales.
void EncodeBlock(const Scheme& scheme, std::span<const float> values,
                 std::byte* block) {
  const size_t groups = values.size() / scheme.group;
  float steps[kMostGroups] = {};
  float mins[kMostGroups] = {};
  const auto members = [&](size_t group) {
    return values.subspan(group * scheme.group, scheme.group);
  };
  if (scheme.min != nullptr) {
    for (size_t group = 0; group < groups; ++group)
      mins[group] = std::max(-std::ranges::min(members(group)), 0.0F);
    WriteScaled({mins, groups}, scheme.min, scheme.min_factor_byte, block);
  }
  for (size_t group = 0; group < groups; ++group) {
    float extreme = Extreme(members(group));
    if (scheme.min != nullptr && !std::isnan(extreme))
      extreme = std::max(std::ranges::max(members(group)) + mins[group], 0.0F);
    steps[group] = scheme.table == nullptr
                       ? UnitFor(extreme, scheme.code(0))
                       : extreme / static_cast<float>(scheme.table[0]);
  }
  if (scheme.scale != nullptr) {
    WriteScaled({steps, groups}, scheme.scale, scheme.factor_byte, block);
  } else if (scheme.factor_is_exponent) {
    // The largest weight becomes 8 to 16 units.
    const int exponent =
        std::clamp(std::ilogb(LargestMagnitude(values)), -125, 127);
    block[scheme.factor_byte] = static_cast<std::byte>(exponent + 125);
    steps[0] = ReadFactor(scheme, block);
  } else {
    steps[0] = WriteHalf(steps[0], block + scheme.factor_byte);
  }
  for (int i = 0; i < std::ssize(values); ++i) {
    const int group = i / scheme.group;
    float code = (values[i] + mins[group]) * Reciprocal(steps[group]);
    if (scheme.table != nullptr)
      code = static_cast<float>(NearestEntry(scheme.table, code));
    WriteNearest(code, scheme.code(i), block);
  }
}

}  // namespace

void Scheme::Decode(Block block, std::span<float> values) const {
  std::byte bytes[kMostBytes];
  type.Export(block.header, 1, std::ssize(values), bytes);
  float* out = values.data();
  for (int64_t i = 0; i < std::ssize(values) / type.weights; ++i) {
    const std::byte* stored = bytes + i * type.bytes();
    const float factor = ReadFactor(*this, stored);
    for (int first = 0; first < type.weights; first += group) {
      const auto of_group = [&](Number (*number)(int)) {
        return static_cast<float>(Read(stored, number(first / group)));
      };
      const float step = scale == nullptr ? factor : factor * of_group(scale);
      const float least =
          min == nullptr ? 0
                         : ReadHalf(stored + min_factor_byte) * of_group(min);
      for (int weight = first; weight < first + group; weight += 4) {
        Number number = code(weight);
        for (int k = 0; k < 4; ++k, ++number.low.byte, ++number.high.byte) {
          const int value = Read(stored, number);
          *out++ = step * static_cast<float>(table == nullptr ? value
                                                              : table[value]) -
                   least;
        }
      }
    }
  }
}

void Scheme::Encode(std::span<const float> values,
                    BlockParts<uint32_t> block) const {
  std::byte bytes[kMostBytes] = {};
  for (int64_t i = 0; i < std::ssize(values) / type.weights; ++i) {
    EncodeBlock(*this, values.subspan(i * type.weights, type.weights),
                bytes + i * type.bytes());
  }
  type.Import(bytes, 1, std::ssize(values), block.header);
}

}  // namespace moe::gguf

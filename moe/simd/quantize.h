// The steps that weights and activations share on their way to 8 bits, with
// SIMD. Results are the same on every CPU.

#ifndef MOE_SIMD_QUANTIZE_H_
#define MOE_SIMD_QUANTIZE_H_

#include <cmath>
#include <cstdint>
#include <span>

#include "moe/base/random.h"

namespace moe {

inline constexpr int64_t kLongestRotation = 512;
inline constexpr int64_t kShortestRotation = 64;

// The sign of element `index` of a piece. Part of the stored formats: these
// must never change.
constexpr float RotationSign(uint64_t index) {
  return RandomKey(0).Bits(index) >> 63 ? -1 : 1;
}

// Multiplies by a fixed orthogonal matrix (random signs, then Hadamard), which
// spreads any outlier over its neighbours and leaves dot products as they
// were. The length is a multiple of kShortestRotation, at most
// kLongestRotation, and is rotated in pieces that are powers of two.
void Rotate(std::span<float> values);
void RotateBack(std::span<float> values);

// 0 for a scale that cannot be divided by.
inline float Reciprocal(float scale) {
  return std::isnormal(scale) ? 1 / scale : 0;
}

// NaN if there is one.
float LargestMagnitude(std::span<const float> values);

// Stores round(value / step), limited to plus or minus 127, and returns the sum
// of the codes. A step of zero or NaN gives zeros.
int32_t RoundToInt8(std::span<const float> values, float step, int8_t* codes);

}  // namespace moe

#endif  // MOE_SIMD_QUANTIZE_H_

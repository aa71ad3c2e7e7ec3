// Element-wise work on one row, with SIMD. Any length and alignment will do.

#ifndef MOE_SIMD_ROWS_H_
#define MOE_SIMD_ROWS_H_

#include <cstdint>
#include <span>

#include "moe/base/random.h"
#include "moe/base/tensor.h"

namespace moe {

// Copies `count` elements, rounding to the nearest even if they narrow.
void ConvertRow(DType from_type, const void* from, DType to_type, void* to,
                int64_t count);

// IEEE half precision, as bit patterns.
void HalfToFloat(const uint16_t* from, float* to, int64_t count);
void FloatToHalf(const float* from, uint16_t* to, int64_t count);

// y += scale * x
void AddScaled(float scale, DType x_type, const void* x, std::span<float> y);

// The sum of a[i] * b[i], in f32.
float Dot(DType a_type, const void* a, std::span<const float> b);

// Bell-shaped values (each the sum of four uniform ones), the same on any CPU.
void FillRandom(RandomKey key, float mean, float deviation,
                std::span<float> values);

}  // namespace moe

#endif  // MOE_SIMD_ROWS_H_

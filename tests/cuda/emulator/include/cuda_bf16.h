// Stands in for CUDA's bf16 conversions and arithmetic.

#ifndef TESTS_CUDA_EMULATOR_INCLUDE_CUDA_BF16_H_
#define TESTS_CUDA_EMULATOR_INCLUDE_CUDA_BF16_H_

#include <cmath>

#include "hwy/base.h"

// NOLINTBEGIN: these are CUDA's names.

struct __nv_bfloat162 {
  hwy::bfloat16_t x, y;
};

inline __nv_bfloat162 __floats2bfloat162_rn(float x, float y) {
  return {hwy::BF16FromF32(x), hwy::BF16FromF32(y)};
}

inline __nv_bfloat162 __hfma2(__nv_bfloat162 a, __nv_bfloat162 b,
                              __nv_bfloat162 c) {
  const auto wide = [](hwy::bfloat16_t v) { return hwy::F32FromBF16(v); };
  return __floats2bfloat162_rn(std::fma(wide(a.x), wide(b.x), wide(c.x)),
                               std::fma(wide(a.y), wide(b.y), wide(c.y)));
}

// NOLINTEND

#endif  // TESTS_CUDA_EMULATOR_INCLUDE_CUDA_BF16_H_

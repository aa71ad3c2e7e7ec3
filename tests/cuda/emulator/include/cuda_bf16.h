// Stands in for CUDA's bf16 conversions.

#ifndef TESTS_CUDA_EMULATOR_INCLUDE_CUDA_BF16_H_
#define TESTS_CUDA_EMULATOR_INCLUDE_CUDA_BF16_H_

#include "hwy/base.h"

// NOLINTBEGIN: these are CUDA's names.

struct __nv_bfloat162 {
  hwy::bfloat16_t x, y;
};

inline __nv_bfloat162 __floats2bfloat162_rn(float x, float y) {
  return {hwy::BF16FromF32(x), hwy::BF16FromF32(y)};
}

// NOLINTEND

#endif  // TESTS_CUDA_EMULATOR_INCLUDE_CUDA_BF16_H_

// Stands in for CUDA's f16 conversions.

#ifndef TESTS_CUDA_EMULATOR_INCLUDE_CUDA_FP16_H_
#define TESTS_CUDA_EMULATOR_INCLUDE_CUDA_FP16_H_

#include <cstdint>

#include "hwy/base.h"

// NOLINTBEGIN: these are CUDA's names.

using __half = hwy::float16_t;

inline __half __ushort_as_half(uint16_t bits) {
  return hwy::BitCastScalar<__half>(bits);
}
inline uint16_t __half_as_ushort(__half value) {
  return hwy::BitCastScalar<uint16_t>(value);
}
inline float __half2float(__half value) { return hwy::F32FromF16(value); }
inline __half __float2half_rn(float value) { return hwy::F16FromF32(value); }

// NOLINTEND

#endif  // TESTS_CUDA_EMULATOR_INCLUDE_CUDA_FP16_H_

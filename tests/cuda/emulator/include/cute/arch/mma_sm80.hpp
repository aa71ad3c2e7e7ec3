// Stands in for the one tensor-core instruction that our own kernels use.

#ifndef TESTS_CUDA_EMULATOR_INCLUDE_CUTE_ARCH_MMA_SM80_HPP_
#define TESTS_CUDA_EMULATOR_INCLUDE_CUTE_ARCH_MMA_SM80_HPP_

#include <cstdint>

namespace cute {

// NOLINTBEGIN: these are CUTLASS's names.
struct SM80_16x8x16_F32BF16BF16F32_TN {
  static void fma(float& d0, float& d1, float& d2, float& d3, uint32_t a0,
                  uint32_t a1, uint32_t a2, uint32_t a3, uint32_t b0,
                  uint32_t b1, float c0, float c1, float c2, float c3);
};
// NOLINTEND

}  // namespace cute

#endif  // TESTS_CUDA_EMULATOR_INCLUDE_CUTE_ARCH_MMA_SM80_HPP_

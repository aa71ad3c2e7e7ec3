// The formulas of moe/math/formulas.inc on whole vectors, so that the choice of
// a function is made once for eight values.

#ifndef BACKENDS_CUDA_KERNELS_VECTOR_FORMULAS_H_
#define BACKENDS_CUDA_KERNELS_VECTOR_FORMULAS_H_

#include "backends/cuda/kernels/vectors.h"
#include "moe/math/activation.h"

namespace moe::cuda::formulas {

template <typename Value>
__device__ Vector Each(const Value& value) {
  Vector result;
  MOE_UNROLL
  for (int i = 0; i < kVector; ++i) result[i] = value(i);
  return result;
}

__device__ inline Vector Add(const Vector& a, const Vector& b) {
  return Each([&](int i) { return a[i] + b[i]; });
}
__device__ inline Vector Sub(const Vector& a, const Vector& b) {
  return Each([&](int i) { return a[i] - b[i]; });
}
__device__ inline Vector Mul(const Vector& a, const Vector& b) { return a * b; }
__device__ inline Vector Splat(const Vector& /*like*/, float value) {
  return Each([&](int) { return value; });
}
__device__ inline Vector IfLess(const Vector& a, const Vector& b,
                                const Vector& yes, const Vector& no) {
  return Each([&](int i) { return a[i] < b[i] ? yes[i] : no[i]; });
}
// The hardware's own functions are within a few of a float's last places, for a
// fifth of the instructions.
__device__ inline Vector Logistic(const Vector& x) {
  return Each([&](int i) { return __fdividef(1, 1 + __expf(-x[i])); });
}

#define MOE_FORMULA __device__ inline
#include "moe/math/formulas.inc"
#undef MOE_FORMULA

}  // namespace moe::cuda::formulas

#endif  // BACKENDS_CUDA_KERNELS_VECTOR_FORMULAS_H_

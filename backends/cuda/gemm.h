// A grouped GEMM whose sizes only the GPU knows. backends/cuda/cutlass runs it.

#ifndef BACKENDS_CUDA_GEMM_H_
#define BACKENDS_CUDA_GEMM_H_

#include <cstdint>

#include "moe/base/tensor.h"

namespace moe {
class Context;
}  // namespace moe

namespace moe::cuda {

// Every matrix is stored by rows. D is [m, n].
enum class Product : uint8_t {
  kForward,                // D = A . B', for A [m, k] and B [n, k].
  kUnroundedForward,       // The same, but D is f32.
  kInputGradient,          // D = A . B, for A [m, k] and B [k, n].
  kWeightGradient,         // D = A' . B, for A [k, m] and B [k, n]. D is f32.
  kRoundedWeightGradient,  // The same, but D has the type of A and B.
};

constexpr bool IsForward(Product product) {
  return product == Product::kForward || product == Product::kUnroundedForward;
}
constexpr bool HasF32Result(Product product) {
  return product == Product::kUnroundedForward ||
         product == Product::kWeightGradient;
}
constexpr bool IsWeightGradient(Product product) {
  return product == Product::kWeightGradient ||
         product == Product::kRoundedWeightGradient;
}

// A group with nothing to do has m = 0. In any other, k > 0.
struct GemmSize {
  int m;
  int n;
  int k;
};

// The arrays are in the GPU's memory, with an entry for each group. Every
// address is a multiple of 16 bytes, and every row's length and stride, counted
// in elements, a multiple of 8.
struct GroupedGemm {
  Product product;
  DType type;
  bool accumulates;  // Adds to D. Only for kWeightGradient.
  int groups;
  GemmSize* sizes;
  const void** a;
  const void** b;
  void** d;
  int64_t* a_strides;
  int64_t* b_strides;
  int64_t* d_strides;
};

// Queues it. Sums are in f32, and their order is the same on every run.
void RunGemm(Context& context, const GroupedGemm& gemm);

}  // namespace moe::cuda

#endif  // BACKENDS_CUDA_GEMM_H_

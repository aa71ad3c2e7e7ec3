// The products, as CUTLASS's layouts and types.

#ifndef BACKENDS_CUDA_CUTLASS_LAYOUTS_H_
#define BACKENDS_CUDA_CUTLASS_LAYOUTS_H_

#include <type_traits>

#include "backends/cuda/gemm.h"
#include "cutlass/cutlass.h"
#include "cutlass/layout/matrix.h"

namespace moe::cuda {

// CUTLASS takes A as [m, k] and B as [k, n], so a matrix that is stored the
// other way round is column-major.
template <Product kProduct, typename Element>
struct Layouts {
  using RowMajor = cutlass::layout::RowMajor;
  using ColumnMajor = cutlass::layout::ColumnMajor;
  static constexpr bool kIsWeightGradient = IsWeightGradient(kProduct);

  using A = std::conditional_t<kIsWeightGradient, ColumnMajor, RowMajor>;
  using B = std::conditional_t<IsForward(kProduct), ColumnMajor, RowMajor>;
  using D = RowMajor;
  using Result = std::conditional_t<HasF32Result(kProduct), float, Element>;
};

// Null for success.
inline const char* FailureOf(cutlass::Status status) {
  return status == cutlass::Status::kSuccess
             ? nullptr
             : cutlass::cutlassGetStatusString(status);
}

// Calls Gemm<product>::Run.
template <template <Product> typename Gemm, typename Queue>
const char* RunProduct(const GroupedGemm& gemm, const Queue& queue) {
  const auto run = gemm.product == Product::kForward
                       ? Gemm<Product::kForward>::Run
                   : gemm.product == Product::kUnroundedForward
                       ? Gemm<Product::kUnroundedForward>::Run
                   : gemm.product == Product::kInputGradient
                       ? Gemm<Product::kInputGradient>::Run
                   : gemm.product == Product::kWeightGradient
                       ? Gemm<Product::kWeightGradient>::Run
                       : Gemm<Product::kRoundedWeightGradient>::Run;
  return FailureOf(run(gemm, queue));
}

}  // namespace moe::cuda

#endif  // BACKENDS_CUDA_CUTLASS_LAYOUTS_H_

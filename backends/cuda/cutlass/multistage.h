// CUTLASS's grouped GEMM for Ampere and later, which finds its tiles on the
// GPU.

#ifndef BACKENDS_CUDA_CUTLASS_MULTISTAGE_H_
#define BACKENDS_CUDA_CUTLASS_MULTISTAGE_H_

#include <type_traits>

#include "backends/cuda/cutlass/gemms.h"
#include "cutlass/gemm/device/gemm_grouped.h"
#include "cutlass/gemm/kernel/default_gemm_grouped.h"

namespace moe::cuda {

// `Tiling` names the element, the kind of core, the shapes and the stages.
template <typename Tiling, Product kProduct, typename Result>
struct MultistageGemm {
  using Element = typename Tiling::Element;
  // CUTLASS takes A as [m, k] and B as [k, n], so a matrix that is stored the
  // other way round is column-major.
  template <bool kTurned>
  using Layout = std::conditional_t<kTurned, cutlass::layout::ColumnMajor,
                                    cutlass::layout::RowMajor>;

  template <typename T>
  static constexpr int kPerAccess = Tiling::kVectorized ? 16 / sizeof(T) : 1;

  using Kernel = typename cutlass::gemm::kernel::DefaultGemmGrouped<
      Element, Layout<kProduct == Product::kWeightGradient>,
      cutlass::ComplexTransform::kNone, kPerAccess<Element>, Element,
      Layout<kProduct == Product::kForward>, cutlass::ComplexTransform::kNone,
      kPerAccess<Element>, Result, Layout<false>, float, typename Tiling::Cores,
      cutlass::arch::Sm80, typename Tiling::Block, typename Tiling::Warp,
      typename Tiling::Instruction,
      cutlass::epilogue::thread::LinearCombination<Result, kPerAccess<Result>,
                                                   float, float>,
      cutlass::gemm::threadblock::GemmBatchedIdentityThreadblockSwizzle,
      Tiling::kStages>::GemmKernel;
  using Gemm = cutlass::gemm::device::GemmGrouped<Kernel>;

  static_assert(sizeof(cutlass::gemm::GemmCoord) == sizeof(GemmSize));

  static cutlass::Status Run(const GroupedGemm& gemm, const GemmQueue& queue) {
    const int blocks = Gemm::maximum_active_blocks() * queue.multiprocessors;
    if (blocks <= 0) return cutlass::Status::kErrorInternal;
    auto** d = reinterpret_cast<Result**>(gemm.d);
    const typename Gemm::Arguments arguments(
        reinterpret_cast<cutlass::gemm::GemmCoord*>(gemm.sizes), gemm.groups,
        blocks, {1.0F, gemm.accumulates ? 1.0F : 0.0F},
        reinterpret_cast<Element**>(const_cast<void**>(gemm.a)),
        reinterpret_cast<Element**>(const_cast<void**>(gemm.b)), d, d,
        gemm.a_strides, gemm.b_strides, gemm.d_strides, gemm.d_strides);
    return Gemm()(arguments, nullptr, queue.stream);
  }
};

template <typename Tiling, Product kProduct>
cutlass::Status RunForResult(const GroupedGemm& gemm, const GemmQueue& queue) {
  if constexpr (kProduct != Product::kInputGradient) {
    if (gemm.result == DType::kF32)
      return MultistageGemm<Tiling, kProduct, float>::Run(gemm, queue);
  }
  return MultistageGemm<Tiling, kProduct, typename Tiling::Element>::Run(gemm,
                                                                         queue);
}

// Returns null, or else what went wrong.
template <typename Tiling>
const char* RunMultistage(const GroupedGemm& gemm, const GemmQueue& queue) {
  const auto run = gemm.product == Product::kForward
                       ? RunForResult<Tiling, Product::kForward>
                   : gemm.product == Product::kInputGradient
                       ? RunForResult<Tiling, Product::kInputGradient>
                       : RunForResult<Tiling, Product::kWeightGradient>;
  const cutlass::Status status = run(gemm, queue);
  return status == cutlass::Status::kSuccess
             ? nullptr
             : cutlass::cutlassGetStatusString(status);
}

}  // namespace moe::cuda

#endif  // BACKENDS_CUDA_CUTLASS_MULTISTAGE_H_

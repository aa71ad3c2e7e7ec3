// CUTLASS's grouped GEMM for Ampere and later, which finds its tiles on the
// GPU.

#ifndef BACKENDS_CUDA_CUTLASS_MULTISTAGE_H_
#define BACKENDS_CUDA_CUTLASS_MULTISTAGE_H_

#include "backends/cuda/cutlass/gemms.h"
#include "backends/cuda/cutlass/layouts.h"
#include "cutlass/gemm/device/gemm_grouped.h"
#include "cutlass/gemm/kernel/default_gemm_grouped.h"

namespace moe::cuda {

// `Tiling` names the element, the kind of core, the shapes and the stages.
template <typename Tiling, Product kProduct>
struct MultistageGemm {
  using Element = typename Tiling::Element;
  using Layout = Layouts<kProduct, Element>;
  using Result = typename Layout::Result;

  template <typename T>
  static constexpr int kPerAccess = Tiling::kVectorized ? 16 / sizeof(T) : 1;

  using Kernel = typename cutlass::gemm::kernel::DefaultGemmGrouped<
      Element, typename Layout::A, cutlass::ComplexTransform::kNone,
      kPerAccess<Element>, Element, typename Layout::B,
      cutlass::ComplexTransform::kNone, kPerAccess<Element>, Result,
      typename Layout::D, float, typename Tiling::Cores, cutlass::arch::Sm80,
      typename Tiling::Block, typename Tiling::Warp,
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

}  // namespace moe::cuda

#endif  // BACKENDS_CUDA_CUTLASS_MULTISTAGE_H_

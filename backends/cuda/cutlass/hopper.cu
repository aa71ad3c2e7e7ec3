// CUTLASS's grouped GEMM on wgmma and the tensor memory accelerator, in bf16.

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "cuda.h"
#include "cuda_runtime.h"

// CUTLASS calls this function of the driver's directly. Linking the driver
// would keep a program from starting on a machine that has none.
static CUresult DriverVersion(int* version) {
  return cudaDriverGetVersion(version) == cudaSuccess ? CUDA_SUCCESS
                                                      : CUDA_ERROR_UNKNOWN;
}
#define cuDriverGetVersion DriverVersion

#include "backends/cuda/cutlass/gemms.h"
#include "backends/cuda/cutlass/layouts.h"
#include "cute/tensor.hpp"
#include "cutlass/epilogue/collective/collective_builder.hpp"
#include "cutlass/gemm/collective/collective_builder.hpp"
#include "cutlass/gemm/device/gemm_universal_adapter.h"
#include "cutlass/gemm/group_array_problem_shape.hpp"
#include "cutlass/gemm/kernel/gemm_universal.hpp"

namespace moe::cuda {
namespace {

using Element = cutlass::bfloat16_t;
using Size = cute::Shape<int, int, int>;
using Tile = cute::Shape<cute::_128, cute::_256, cute::_64>;

// Our arrays of sizes and of strides are read as CUTLASS's tuples. Of a
// stride's three entries only one is not a constant.
static_assert(sizeof(Size) == sizeof(GemmSize));
static_assert(__builtin_bit_cast(GemmSize, Size{1, 2, 3}).m == 1 &&
              __builtin_bit_cast(GemmSize, Size{1, 2, 3}).k == 3);

template <typename Stride>
Stride* AsStrides(int64_t* strides) {
  static_assert(sizeof(Stride) == sizeof(int64_t));
  return reinterpret_cast<Stride*>(strides);
}

template <Product kProduct, bool kAccumulates>
struct HopperGemm {
  using Layout = Layouts<kProduct, Element>;
  using Result = typename Layout::Result;
  // With no source, the epilogue leaves more shared memory for the stages.
  using Source = std::conditional_t<kAccumulates, Result, void>;
  static constexpr int kResultsPerAccess = 16 / sizeof(Result);
  // Two blocks share their loads. Forward pairs them along the outputs, so that
  // an expert's rows are rounded up to one tile and not to two.
  using Cluster = std::conditional_t<IsForward(kProduct),
                                     cute::Shape<cute::_1, cute::_2, cute::_1>,
                                     cute::Shape<cute::_2, cute::_1, cute::_1>>;

  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Tile, Cluster,
      cutlass::epilogue::collective::EpilogueTileAuto, float, float, Source,
      typename Layout::D*, kResultsPerAccess, Result, typename Layout::D*,
      kResultsPerAccess,
      cutlass::epilogue::PtrArrayTmaWarpSpecializedCooperative,
      cutlass::epilogue::fusion::LinearCombination<Result, float,
                                                   Source>>::CollectiveOp;
  using Mainloop = typename cutlass::gemm::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Element,
      typename Layout::A*, 8, Element, typename Layout::B*, 8, float, Tile,
      Cluster,
      cutlass::gemm::collective::StageCountAutoCarveout<static_cast<int>(
          sizeof(typename Epilogue::SharedStorage))>,
      cutlass::gemm::KernelPtrArrayTmaWarpSpecializedCooperative>::CollectiveOp;
  using Kernel = cutlass::gemm::kernel::GemmUniversal<
      cutlass::gemm::GroupProblemShape<Size>, Mainloop, Epilogue>;
  using Gemm = cutlass::gemm::device::GemmUniversalAdapter<Kernel>;

  static_assert(Mainloop::DispatchPolicy::Stages >= (kAccumulates ? 3 : 4));
  static_assert(Kernel::SharedStorageSize <= 227 << 10,
                "Hopper's most for a block");

  static cutlass::Status Run(const GroupedGemm& gemm, const GemmQueue& queue) {
    typename Gemm::Arguments arguments{};
    arguments.mode = cutlass::gemm::GemmUniversalMode::kGrouped;
    arguments.problem_shape = {gemm.groups, reinterpret_cast<Size*>(gemm.sizes),
                               nullptr};
    arguments.mainloop = {
        reinterpret_cast<const Element**>(gemm.a),
        AsStrides<typename Kernel::InternalStrideA>(gemm.a_strides),
        reinterpret_cast<const Element**>(gemm.b),
        AsStrides<typename Kernel::InternalStrideB>(gemm.b_strides)};
    auto& epilogue = arguments.epilogue;
    epilogue.thread.alpha = 1;
    epilogue.thread.beta = kAccumulates ? 1 : 0;
    epilogue.ptr_D = reinterpret_cast<Result**>(gemm.d);
    epilogue.dD = AsStrides<typename Kernel::InternalStrideD>(gemm.d_strides);
    epilogue.dC = AsStrides<typename Kernel::InternalStrideC>(gemm.d_strides);
    if constexpr (kAccumulates) {
      epilogue.ptr_C = const_cast<const Result**>(epilogue.ptr_D);
    }
    arguments.hw_info.device_id = queue.ordinal;
    arguments.hw_info.sm_count = queue.multiprocessors;

    if (Gemm::get_workspace_size(arguments) >
        size_t{kWorkspacePerMultiprocessor} * queue.multiprocessors) {
      return cutlass::Status::kErrorWorkspaceNull;
    }
    const cutlass::Status possible = Gemm::can_implement(arguments);
    if (possible != cutlass::Status::kSuccess) return possible;
    return Gemm().run(arguments, queue.workspace, queue.stream);
  }
};

template <Product kProduct>
using Overwriting = HopperGemm<kProduct, false>;

}  // namespace

const char* RunOnHopper(const GroupedGemm& gemm, const GemmQueue& queue) {
  if (!gemm.accumulates) return RunProduct<Overwriting>(gemm, queue);
  return FailureOf(
      HopperGemm<Product::kWeightGradient, true>::Run(gemm, queue));
}

}  // namespace moe::cuda

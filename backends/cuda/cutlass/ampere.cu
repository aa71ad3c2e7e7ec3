#include "backends/cuda/cutlass/multistage.h"

namespace moe::cuda {
namespace {

// 48 KB of shared memory, so that two blocks fit where a multiprocessor has
// only 100 KB: on sm_86, sm_89 and sm_120.
struct Tiling {
  using Element = cutlass::bfloat16_t;
  using Cores = cutlass::arch::OpClassTensorOp;
  using Block = cutlass::gemm::GemmShape<128, 128, 32>;
  using Warp = cutlass::gemm::GemmShape<64, 64, 32>;
  using Instruction = cutlass::gemm::GemmShape<16, 8, 16>;
  static constexpr int kStages = 3;
  static constexpr bool kVectorized = true;
};

template <Product kProduct>
using Gemm = MultistageGemm<Tiling, kProduct>;

}  // namespace

const char* RunOnAmpere(const GroupedGemm& gemm, const GemmQueue& queue) {
  return RunProduct<Gemm>(gemm, queue);
}

}  // namespace moe::cuda

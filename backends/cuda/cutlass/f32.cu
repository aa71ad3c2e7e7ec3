#include "backends/cuda/cutlass/multistage.h"

namespace moe::cuda {
namespace {

// Not on tensor cores: TF32 would change which experts a router chooses. The
// tile is small because a router's matrix is.
struct Tiling {
  using Element = float;
  using Cores = cutlass::arch::OpClassSimt;
  using Block = cutlass::gemm::GemmShape<64, 128, 8>;
  using Warp = cutlass::gemm::GemmShape<32, 64, 8>;
  using Instruction = cutlass::gemm::GemmShape<1, 1, 1>;
  static constexpr int kStages = 4;
  static constexpr bool kVectorized = false;
};

template <Product kProduct>
using Gemm = MultistageGemm<Tiling, kProduct>;

}  // namespace

const char* RunInF32(const GroupedGemm& gemm, const GemmQueue& queue) {
  return RunProduct<Gemm>(gemm, queue);
}

}  // namespace moe::cuda

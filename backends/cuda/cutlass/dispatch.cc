#include <cstddef>
#include <cstdint>
#include <cstdlib>

#include "absl/strings/str_cat.h"
#include "backends/cuda/cutlass/gemms.h"
#include "backends/cuda/gemm.h"
#include "backends/cuda/gpu.h"
#include "moe/base/status.h"

namespace moe::cuda {

void RunGemm(Context& context, const GroupedGemm& gemm) {
  constexpr int kHopper = 9;  // No later generation has its instructions.
  // So that one GPU can check the GEMMs of both.
  static const bool as_ampere = std::getenv("MOE_AMPERE_GEMM") != nullptr;
  const Gpu& gpu = GpuOf(context);
  const Gpu::Use use(gpu);
  const Arena::Scope scope(context.scratch());
  const auto workspace = context.scratch().Allocate<std::byte>(
      int64_t{gpu.multiprocessors()} * kWorkspacePerMultiprocessor);
  const auto run = gemm.type == DType::kF32                    ? RunInF32
                   : gpu.generation() == kHopper && !as_ampere ? RunOnHopper
                                                               : RunOnAmpere;
  const char* failure = run(gemm, {StreamOf(context), gpu.ordinal(),
                                   gpu.multiprocessors(), workspace.data()});
  if (failure != nullptr) {
    // CUTLASS hides the runtime's error, but a lasting one shows again.
    Check(cudaGetLastError(), "starting a grouped GEMM");
    throw DeviceFailure(absl::InternalError(
        absl::StrCat("CUTLASS could not start a grouped GEMM: ", failure)));
  }
}

}  // namespace moe::cuda

#include "absl/strings/str_cat.h"
#include "backends/cuda/cutlass/gemms.h"
#include "backends/cuda/gemm.h"
#include "backends/cuda/gpu.h"
#include "moe/base/status.h"

namespace moe::cuda {

void RunGemm(Context& context, const GroupedGemm& gemm) {
  const Gpu& gpu = GpuOf(context);
  const Gpu::Use use(gpu);
  const auto run = gemm.type == DType::kF32 ? RunInF32 : RunOnAmpere;
  const char* failure = run(gemm, {StreamOf(context), gpu.multiprocessors()});
  if (failure != nullptr) {
    // CUTLASS hides the runtime's error, but a lasting one shows again.
    Check(cudaGetLastError(), "starting a grouped GEMM");
    throw DeviceFailure(absl::InternalError(
        absl::StrCat("CUTLASS could not start a grouped GEMM: ", failure)));
  }
}

}  // namespace moe::cuda

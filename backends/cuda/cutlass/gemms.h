// RunGemm for each type, each in a source of its own, as they take long to
// compile. The GPU is the current one.

#ifndef BACKENDS_CUDA_CUTLASS_GEMMS_H_
#define BACKENDS_CUDA_CUTLASS_GEMMS_H_

#include "backends/cuda/gemm.h"
#include "cuda_runtime.h"

namespace moe::cuda {

struct GemmQueue {
  cudaStream_t stream;
  int multiprocessors;
};

// Each returns null, or else what went wrong.
const char* RunOnAmpere(const GroupedGemm& gemm, const GemmQueue& queue);
const char* RunInF32(const GroupedGemm& gemm, const GemmQueue& queue);

}  // namespace moe::cuda

#endif  // BACKENDS_CUDA_CUTLASS_GEMMS_H_

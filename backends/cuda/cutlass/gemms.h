// RunGemm for each kind of hardware, each in a source of its own: they take
// long to compile, and for different architectures. The GPU is the current one.

#ifndef BACKENDS_CUDA_CUTLASS_GEMMS_H_
#define BACKENDS_CUDA_CUTLASS_GEMMS_H_

#include "backends/cuda/gemm.h"
#include "cuda_runtime.h"

namespace moe::cuda {

struct GemmQueue {
  cudaStream_t stream;
  int ordinal;
  int multiprocessors;
  void* workspace;  // kWorkspacePerMultiprocessor bytes for each.
};

// Hopper keeps a few 128-byte descriptors of tensors for each block.
inline constexpr int kWorkspacePerMultiprocessor = 1024;

// Each returns null, or else what went wrong.
const char* RunOnHopper(const GroupedGemm& gemm, const GemmQueue& queue);
const char* RunOnAmpere(const GroupedGemm& gemm, const GemmQueue& queue);
const char* RunInF32(const GroupedGemm& gemm, const GemmQueue& queue);

}  // namespace moe::cuda

#endif  // BACKENDS_CUDA_CUTLASS_GEMMS_H_

// Counts the tokens of each expert, without waiting for the host.

#include <cstdint>
#include <span>

#include "backends/cuda/kernels/gpu_kernels.h"
#include "backends/cuda/kernels/launch.h"

namespace moe::cuda {
namespace {

// NOLINTNEXTLINE(google-runtime-int): the type that atomicAdd takes.
using Count = unsigned long long;
constexpr int64_t kIdsPerBlock = 4096;

__global__ void __launch_bounds__(kBlockThreads)
    CountLoadKernel(const int32_t* ids, int64_t count, int64_t tokens,
                    int experts, Count* counts, Count* total) {
  const auto thread = static_cast<int>(threadIdx.x);
  auto* own = SharedMemory<int>();
  for (int e = thread; e < experts; e += kBlockThreads) own[e] = 0;
  __syncthreads();
  const int64_t first = blockIdx.x * kIdsPerBlock;
  for (int64_t i = first + thread; i < count && i < first + kIdsPerBlock;
       i += kBlockThreads) {
    if (SlotRouting::IsUsed(ids[i], experts)) atomicAdd(own + ids[i], 1);
  }
  __syncthreads();
  for (int e = thread; e < experts; e += kBlockThreads) {
    if (own[e] > 0) atomicAdd(counts + e, static_cast<Count>(own[e]));
  }
  if (first + thread == 0) atomicAdd(total, static_cast<Count>(tokens));
}

}  // namespace

void GpuKernels::CountLoad(Context& context, std::span<const int32_t> ids,
                           int64_t tokens, std::span<int64_t> counts,
                           int64_t* total) const {
  if (std::ssize(counts) > kMostExperts)
    return DeviceKernels::CountLoad(context, ids, tokens, counts, total);
  Launch(context, CountLoadKernel,
         {dim3(CeilDiv(std::ssize(ids), kIdsPerBlock)), dim3(kBlockThreads),
          static_cast<int64_t>(counts.size() * sizeof(int))},
         ids.data(), std::ssize(ids), tokens, static_cast<int>(counts.size()),
         reinterpret_cast<Count*>(counts.data()),
         reinterpret_cast<Count*>(total));
}

}  // namespace moe::cuda

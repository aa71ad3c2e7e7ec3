// The stable counting sort that turns a routing into a plan. The assignments
// are cut into chunks. One kernel counts each chunk's experts, and another
// places each chunk's rows; a small batch is one chunk, and needs only that
// one.

#include <algorithm>
#include <cstdint>
#include <span>

#include "backends/cuda/kernels/gpu_kernels.h"
#include "backends/cuda/kernels/launch.h"

namespace moe::cuda {
namespace {

constexpr int64_t kShortestChunk = 512;
constexpr int64_t kMostChunks = 128;

struct Sorting {
  // Of this block's chunk.
  __device__ int64_t First() const { return blockIdx.x * chunk; }
  __device__ int64_t End() const {
    return First() + chunk < assignments ? First() + chunk : assignments;
  }
  // -1 for an unused slot.
  __device__ int ExpertOf(int64_t assignment) const {
    const int32_t id = ids[assignment];
    return SlotRouting::IsUsed(id, experts) ? id : -1;
  }

  const int32_t* ids;
  const float* weights;
  int64_t assignments;
  int64_t slots;
  int64_t chunk;
  int experts;
  int32_t* counts;  // [chunks, experts], if there are several chunks.
  // The plan.
  int64_t* offsets;
  int32_t* row_tokens;
  float* row_weights;
  int64_t* row_of_assignment;
};

// For a whole block.
__device__ void CountChunk(const Sorting& sorting, int32_t* counts) {
  for (int e = threadIdx.x; e < sorting.experts; e += kBlockThreads)
    counts[e] = 0;
  __syncthreads();
  for (int64_t i = sorting.First() + threadIdx.x; i < sorting.End();
       i += kBlockThreads) {
    if (const int expert = sorting.ExpertOf(i); expert >= 0) {
      atomicAdd(&counts[expert], 1);
    }
  }
  __syncthreads();
}

__global__ void __launch_bounds__(kBlockThreads) CountKernel(Sorting sorting) {
  auto* counts = SharedMemory<int32_t>();
  CountChunk(sorting, counts);
  for (int e = threadIdx.x; e < sorting.experts; e += kBlockThreads) {
    sorting.counts[int64_t{blockIdx.x} * sorting.experts + e] = counts[e];
  }
}

// For a whole warp: adds the start of each expert's rows to `next`.
__device__ void AddStarts(const Sorting& sorting, const int64_t* totals,
                          int64_t* next) {
  int64_t passed = 0;
  for (int first = 0; first < sorting.experts; first += kWarp) {
    const int e = first + Lane();
    const int64_t own = e < sorting.experts ? totals[e] : 0;
    int64_t through = own;
    for (int distance = 1; distance < kWarp; distance *= 2) {
      const int64_t lower = __shfl_up_sync(kAllLanes, through, distance);
      if (Lane() >= distance) through += lower;
    }
    if (e < sorting.experts) {
      next[e] += passed + through - own;
      if (blockIdx.x == 0) sorting.offsets[e] = next[e];
    }
    passed += __shfl_sync(kAllLanes, through, kWarp - 1);
  }
  if (blockIdx.x == 0 && Lane() == 0) sorting.offsets[sorting.experts] = passed;
  __syncwarp();
}

// For a whole warp. Lanes with the same expert take its next rows in order.
__device__ void PlaceChunk(const Sorting& sorting, int64_t* next) {
  for (int64_t first = sorting.First(); first < sorting.End(); first += kWarp) {
    const int64_t i = first + Lane();
    const int expert = i < sorting.End() ? sorting.ExpertOf(i) : -1;
    const unsigned peers = __match_any_sync(kAllLanes, expert);
    const int rank = __popc(peers & ((1U << Lane()) - 1));
    const int64_t row = expert < 0 ? -1 : next[expert] + rank;
    __syncwarp();
    if (expert >= 0) {
      if (rank == 0) next[expert] += __popc(peers);
      sorting.row_tokens[row] = static_cast<int32_t>(i / sorting.slots);
      sorting.row_weights[row] = sorting.weights[i];
    }
    if (i < sorting.End()) sorting.row_of_assignment[i] = row;
    __syncwarp();
  }
}

__global__ void __launch_bounds__(kBlockThreads) PlaceKernel(Sorting sorting) {
  auto* totals = SharedMemory<int64_t>();
  int64_t* next = totals + sorting.experts;
  const int32_t* counts = sorting.counts;
  if (gridDim.x == 1) {
    auto* own = reinterpret_cast<int32_t*>(next + sorting.experts);
    CountChunk(sorting, own);
    counts = own;
  }
  for (int e = threadIdx.x; e < sorting.experts; e += kBlockThreads) {
    int64_t total = 0;
    int64_t before = 0;
    for (int64_t chunk = 0; chunk < gridDim.x; ++chunk) {
      if (chunk == blockIdx.x) before = total;
      total += counts[chunk * sorting.experts + e];
    }
    totals[e] = total;
    next[e] = before;
  }
  __syncthreads();
  if (threadIdx.x >= kWarp) return;
  AddStarts(sorting, totals, next);
  PlaceChunk(sorting, next);
}

}  // namespace

Plan GpuKernels::Sort(Context& context, const SlotRouting& routing,
                      int64_t expert_count, Arena& keep) const {
  if (expert_count > kMostExperts)
    return DeviceKernels::Sort(context, routing, expert_count, keep);
  const int64_t count = std::ssize(routing.experts);
  const auto offsets = keep.Allocate<int64_t>(expert_count + 1);
  const auto tokens = keep.Allocate<int32_t>(count);
  const auto weights = keep.Allocate<float>(count);
  const auto rows = keep.Allocate<int64_t>(count);

  const Arena::Scope scope(context.scratch());
  const int64_t chunk =
      std::max(kShortestChunk, RoundUp(CeilDiv(count, kMostChunks), kWarp));
  const int64_t chunks = std::max<int64_t>(CeilDiv(count, chunk), 1);
  const Sorting sorting{
      .ids = routing.experts.data(),
      .weights = routing.weights.data(),
      .assignments = count,
      .slots = routing.slots,
      .chunk = chunk,
      .experts = static_cast<int>(expert_count),
      .counts =
          context.scratch().Allocate<int32_t>(chunks * expert_count).data(),
      .offsets = offsets.data(),
      .row_tokens = tokens.data(),
      .row_weights = weights.data(),
      .row_of_assignment = rows.data()};
  constexpr int64_t kBytesPerExpert = 2 * sizeof(int64_t) + sizeof(int32_t);
  const LaunchShape shape{dim3(chunks), dim3(kBlockThreads),
                          expert_count * kBytesPerExpert};
  if (chunks > 1) Launch(context, CountKernel, shape, sorting);
  Launch(context, PlaceKernel, shape, sorting);
  return {.offsets = offsets,
          .tokens = tokens,
          .weights = weights,
          .row_of_assignment = rows,
          .slots = routing.slots,
          .row_bound = count};
}

}  // namespace moe::cuda

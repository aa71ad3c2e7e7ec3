// A grouped product in bf16, with a block on each multiprocessor. Its four
// warpgroups each have one role, and meet only in the Pipeline.

#ifndef BACKENDS_CUDA_HOPPER_KERNEL_H_
#define BACKENDS_CUDA_HOPPER_KERNEL_H_

#include <cstdint>
#include <type_traits>

#include "backends/cuda/hopper/finishers.h"
#include "backends/cuda/hopper/loader.h"
#include "backends/cuda/hopper/multiplier.h"
#include "cutlass/arch/reg_reconfig.h"

namespace moe::cuda::hopper {

inline constexpr int kThreads = (2 + kSlabsDown) * kRoleThreads;

template <typename Result>
struct Job {
  Source a;
  Source b;
  Shape shape;
  Result result;
  int ahead;
};

// The row of D at which a tile starts.
template <Product kProduct>
__device__ int64_t TopRow(const Shape& shape, const Tile& tile) {
  return tile.top + (kProduct == Product::kWeightGradient
                         ? int64_t{tile.group} * shape.other_side
                         : tile.first_row);
}

template <Product kProduct, typename Result, typename Memory>
__device__ __forceinline__ void Multiply(const Job<Result>& job, Memory& memory,
                                         int half) {
  Schedule<kProduct> schedule(job.shape);
  typename Memory::Cursor cursor;
  Sums<kProduct> sums;
  // A new barrier counts as having just passed its odd phase.
  uint32_t vacancy = half < Memory::kHalfTiles ? 1 : 0;
  for (Tile tile; (tile = schedule.Next()).height > 0; vacancy ^= 1) {
    const int rows = tile.height - half * kSide;
#pragma unroll 1
    for (int step = 0; step < tile.Steps(); ++step, cursor.Advance()) {
      const Stage& stage = memory.stages[cursor.stage];
      memory.loaded[cursor.stage].wait(cursor.parity);
      if (rows > 0) {
        sums.Add(stage.a[half], stage.b[0], tile.depth - step * kSide,
                 step == 0);
      }
      Signal(memory.used[cursor.stage]);
    }
    if constexpr (std::is_same_v<Result, StoreFloats>) {
      const int64_t top = TopRow<kProduct>(job.shape, tile) + half * kSide;
      sums.ForEachPair([&](int row, int col, float2 pair) {
        if (row < rows) job.result.Store(top + row, tile.left + col, pair);
      });
    } else {
      memory.vacant[half].wait(vacancy);
      if (rows > 0) sums.Store(memory.results[half % Memory::kHalfTiles]);
      Signal(memory.filled[half]);
    }
  }
}

template <Product kProduct, typename Result, typename Memory>
__device__ void Finish(const Job<Result>& job, Memory& memory) {
  Schedule<kProduct> schedule(job.shape);
  uint32_t parity = 0;
  for (Tile tile; (tile = schedule.Next()).height > 0; parity ^= 1) {
    job.result.Prepare(tile);
#pragma unroll 1
    for (int half = 0; half < kSlabsDown; ++half) {
      const int top = half * kSide + WarpInRole() * kWarpRows;
      memory.filled[half].wait(parity);
      job.result.Finish(
          tile, {memory.results[half % Memory::kHalfTiles],
                 TopRow<kProduct>(job.shape, tile) + top, tile.height - top});
      Signal(memory.vacant[(half + Memory::kHalfTiles) % kSlabsDown]);
    }
  }
}

template <Product kProduct, typename Result, typename Memory>
__global__ void __launch_bounds__(kThreads, 1)
    ProductKernel(const __grid_constant__ Job<Result> job) {
  Memory& memory = Memory::Start();
  FollowEarlierKernels();
  // The shuffle tells the compiler that a warp does not diverge here.
  const int role = __shfl_sync(kAllLanes, threadIdx.x / kRoleThreads, 0);
  if (role == 0) {
    cutlass::arch::warpgroup_reg_dealloc<64>();
    Loader<kProduct, Memory>(job.shape, job.a, job.b, memory, job.ahead).Run();
  } else if (role == 1) {
    cutlass::arch::warpgroup_reg_dealloc<112>();
    if constexpr (!std::is_same_v<Result, StoreFloats>)
      Finish<kProduct>(job, memory);
  } else {
    cutlass::arch::warpgroup_reg_alloc<168>();
    Multiply<kProduct>(job, memory, role - 2);
  }
}

}  // namespace moe::cuda::hopper

#endif  // BACKENDS_CUDA_HOPPER_KERNEL_H_

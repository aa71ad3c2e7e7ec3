// The shared memory through which a block's warps hand each other their work:
// from the loaders to the two multipliers, and from those to the finishers.

#ifndef BACKENDS_CUDA_HOPPER_PIPELINE_H_
#define BACKENDS_CUDA_HOPPER_PIPELINE_H_

#include <cstdint>

#include "backends/cuda/hopper/tiles.h"
#include "cutlass/arch/barrier.h"

namespace moe::cuda::hopper {

// Each role is a warpgroup.
inline constexpr int kRoleWarps = 4;
inline constexpr int kRoleThreads = kRoleWarps * kWarp;
// Of a slab, for each of a multiplier's or a finisher's warps.
inline constexpr int kWarpRows = kSide / kRoleWarps;

__device__ inline int WarpInRole() { return threadIdx.x / kWarp % kRoleWarps; }

// In bf16, with the 128-byte swizzle of the copy engine and the tensor cores.
struct Slab {
  static constexpr int kVectors = kSide / kVector;  // Of a row.

  __device__ uint4& At(int row, int vector) {
    return vectors[row][vector ^ (row % kVectors)];
  }

  uint4 vectors[kSide][kVectors];
};

struct Stage {
  Slab a[kSlabsDown];
  Slab b[kSlabsAcross];
};

// What one multiplier makes of a tile.
struct HalfTile {
  __device__ uint4& At(int row, unsigned vector) {
    return slabs[vector / Slab::kVectors].At(row, vector % Slab::kVectors);
  }

  Slab slabs[kSlabsAcross];
};

using Barrier = cutlass::arch::ClusterTransactionBarrier;

// Once for a warp, when all its lanes are done.
__device__ inline void Signal(const Barrier& barrier) {
  __syncwarp();
  if (Lane() == 0) barrier.arrive();
}

// With room for one half tile, the multipliers take turns at it.
template <int kStageCount, int kHalfTileCount>
struct Pipeline {
  static constexpr int kStages = kStageCount;
  static constexpr int kHalfTiles = kHalfTileCount;
  static constexpr int kAlignment = 1024;  // The swizzle's period.

  // For a whole block.
  __device__ static Pipeline& Start() {
    auto* memory = SharedMemory<char>();
    auto& pipeline = *reinterpret_cast<Pipeline*>(
        memory + (-cute::cast_smem_ptr_to_uint(memory) & (kAlignment - 1)));
    if (threadIdx.x == 0) {
      for (int i = 0; i < kStages; ++i) {
        // Each thread's own copies, and each warp's by the copy engine.
        pipeline.loaded[i].init(kRoleThreads + kRoleWarps);
        pipeline.used[i].init(kSlabsDown * kRoleWarps);
      }
      for (int i = 0; i < kSlabsDown; ++i) {
        pipeline.filled[i].init(kRoleWarps);
        pipeline.vacant[i].init(kRoleWarps);
      }
      cutlass::arch::fence_barrier_init();
      cutlass::arch::fence_view_async_shared();
    }
    __syncthreads();
    return pipeline;
  }

  // A role's place in the ring of stages.
  struct Cursor {
    __device__ void Advance() {
      if (++stage < kStages) return;
      stage = 0;
      parity ^= 1;
    }

    int stage = 0;
    uint32_t parity = 0;
  };

  Stage stages[kStages];
  HalfTile results[kHalfTiles];
  Barrier loaded[kStages];
  Barrier used[kStages];
  // For each multiplier.
  Barrier filled[kSlabsDown];
  Barrier vacant[kSlabsDown];
};

}  // namespace moe::cuda::hopper

#endif  // BACKENDS_CUDA_HOPPER_PIPELINE_H_

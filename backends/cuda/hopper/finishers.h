// What becomes of a tile's sums. A finisher takes them in bf16, while the
// multipliers go on with the next tile. Each has:
//
//   Prepare(tile)       before the sums are there
//   Finish(tile, part)  for one warp's rows of half the tile

#ifndef BACKENDS_CUDA_HOPPER_FINISHERS_H_
#define BACKENDS_CUDA_HOPPER_FINISHERS_H_

#include <cstdint>

#include "backends/cuda/hopper/pipeline.h"
#include "backends/cuda/kernels/activators.h"

namespace moe::cuda::hopper {

struct Part {
  __device__ uint4 At(int row, int vector) const {
    return sums.At(WarpInRole() * kWarpRows + row, vector);
  }

  HalfTile& sums;
  int64_t first_row;  // Of D, with all the groups in turn.
  int rows;           // It may be negative, or more than the warp has.
};

struct StoreRounded {
  __device__ void Prepare(const Tile& /*tile*/) const {}

  __device__ void Finish(const Tile& tile, const Part& part) const {
    const int col = tile.left + Lane() * kVector;
    if (col >= to.cols()) return;
    MOE_UNROLL
    for (int row = 0; row < kWarpRows; ++row) {
      if (row < part.rows)
        to.At(part.first_row + row, col) = part.At(row, Lane());
    }
  }

  PackedRows to;
};

// Not a finisher: f32 goes to memory straight from a multiplier's registers.
struct StoreFloats {
  __device__ void Store(int64_t row, int col, float2 pair) const {
    if (col >= cols) return;
    auto& target = *reinterpret_cast<float2*>(data + row * stride + col);
    target = adds ? float2{target.x + pair.x, target.y + pair.y} : pair;
  }

  float* data;
  int64_t stride;
  int cols;
  bool adds;
};

struct FinishActivation {
  __device__ void Prepare(const Tile& /*tile*/) const {}

  // A gated tile has half the columns, so that a warp takes two rows at once.
  __device__ void Finish(const Tile& tile, const Part& part) const {
    const int lanes = activator.gated() ? kWarp / 2 : kWarp;
    const int vector = Lane() & (lanes - 1);
    const int col = tile.left + vector * kVector;
    if (col >= activator.cols()) return;
    const int end = min(part.rows, kWarpRows);
    for (int row = Lane() >= lanes; row < end; row += lanes == kWarp ? 1 : 2) {
      activator.Apply(tile.group, part.first_row + row, col,
                      Unpack(part.At(row, vector)),
                      Unpack(part.At(row, vector | kWarp / 2)));
    }
  }

  Activator<PackedRows> activator;
};

struct FinishActivationBackward {
  __device__ void Prepare(const Tile& tile) const {
    constexpr int kLine = 64;  // Columns.
    const int row = threadIdx.x % kRoleThreads;
    const int end = min(tile.left + kTileCols, activator.cols());
    for (int col = tile.left; col < end && row < tile.height; col += kLine) {
      activator.ForAddresses(
          tile.first_row + tile.top + row, col, [](const void* address) {
            asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
          });
    }
  }

  __device__ void Finish(const Tile& tile, const Part& part) const {
    const int col = tile.left + Lane() * kVector;
    const bool exists = col < activator.cols();
    const int end = min(part.rows, kWarpRows);
    const auto fetch = [&](int row) {
      return exists && row < end ? activator.Fetch(part.first_row + row, col)
                                 : ActivatorBackward<PackedRows>::Fetched();
    };
    auto next = fetch(0);
    for (int row = 0; row < end; ++row) {
      const auto fetched = next;
      next = fetch(row + 1);
      const float dot =
          WarpSum(exists ? activator.Apply(part.first_row + row, col, fetched,
                                           Unpack(part.At(row, Lane())))
                         : 0.0F);
      if (Lane() == 0 && dots.present())
        dots.StoreOne(part.first_row + row, tile.left / kTileCols, dot);
    }
  }

  ActivatorBackward<PackedRows> activator;
  Rows dots;  // A column for each tile across.
};

}  // namespace moe::cuda::hopper

#endif  // BACKENDS_CUDA_HOPPER_FINISHERS_H_

// How a grouped product is cut into tiles, and which of them a block takes.

#ifndef BACKENDS_CUDA_HOPPER_TILES_H_
#define BACKENDS_CUDA_HOPPER_TILES_H_

#include "backends/cuda/gemm.h"
#include "backends/cuda/kernels/launch.h"
#include "backends/cuda/kernels/plan_view.h"

namespace moe::cuda::hopper {

// A slab is this many rows and columns. Each step of a tile multiplies two
// slabs of A by four of B.
inline constexpr int kSide = 64;
inline constexpr int kSlabsDown = 2;
inline constexpr int kSlabsAcross = 4;
inline constexpr int kTileRows = kSlabsDown * kSide;
inline constexpr int kTileCols = kSlabsAcross * kSide;

// D is [m, n], and the sums run over k. A group's rows are its m or, in a
// weight gradient, its k.
struct Shape {
  PlanView plan;
  int other_side;  // The one of m and k that all groups share.
  int tiles_across;
  // A tile's second pair of slabs of B is this far after the first. For a gated
  // matrix those are the up rows, and tiles are half as far apart.
  int second_pair;
  int tile_spacing;
};

struct Tile {
  __device__ int Steps() const { return max((depth + kSide - 1) / kSide, 1); }

  int group;
  int first_row;  // Of the group, in the plan.
  int top;        // Among the group's m.
  int left;
  int height;
  int depth;
};

// Deals the tiles of all the groups to the blocks in turn. For a whole warp.
template <Product kProduct>
class Schedule {
 public:
  __device__ explicit Schedule(const Shape& shape) : shape_(shape) {}

  // The height is 0 after the last.
  __device__ Tile Next() {
    constexpr bool kOfWeights = kProduct == Product::kWeightGradient;
    const PlanView& plan = shape_.plan;
    for (; group_ < plan.groups(); group_ += kWarp) {
      const int group = min(group_ + Lane(), plan.groups() - 1);
      const auto first_row = static_cast<int>(plan.Start(group));
      const int rows = static_cast<int>(plan.Start(group + 1)) - first_row;
      const int m = kOfWeights ? shape_.other_side : rows;
      const int own =
          group == group_ + Lane() ? TilesDown(m) * shape_.tiles_across : 0;
      const int through = WarpSumThrough(own);
      const int passed = __popc(__ballot_sync(kAllLanes, through <= index_));
      if (passed == kWarp) {
        index_ -= __shfl_sync(kAllLanes, through, kWarp - 1);
        continue;
      }
      group_ += passed;
      index_ -= __shfl_sync(kAllLanes, through - own, passed);
      Tile tile = TileOf(__shfl_sync(kAllLanes, m, passed));
      tile.first_row = __shfl_sync(kAllLanes, first_row, passed);
      tile.depth =
          kOfWeights ? __shfl_sync(kAllLanes, rows, passed) : shape_.other_side;
      index_ += static_cast<int>(gridDim.x);
      return tile;
    }
    return {};
  }

 private:
  __device__ static int TilesDown(int m) {
    return (m + kTileRows - 1) / kTileRows;
  }

  // Tiles run down narrow bands, so that the blocks at work at one time share
  // most of A and B in the cache.
  __device__ Tile TileOf(int m) const {
    constexpr unsigned kBand = 16;
    const unsigned in_band = kBand * shape_.tiles_across;
    const unsigned band_top = index_ / in_band * kBand;
    const unsigned within = index_ % in_band;
    const unsigned band = min(kBand, TilesDown(m) - band_top);
    const int top = (band_top + within % band) * kTileRows;
    return {.group = group_,
            .top = top,
            .left = static_cast<int>(within / band) * shape_.tile_spacing,
            .height = min(m - top, kTileRows)};
  }

  const Shape& shape_;
  int group_ = 0;
  int index_ = static_cast<int>(blockIdx.x);  // From the group's first tile.
};

}  // namespace moe::cuda::hopper

#endif  // BACKENDS_CUDA_HOPPER_TILES_H_

// Fills the stages. The copy engine takes whole slabs. Rows that must be
// gathered, or that a group's end cuts short, are copied by the threads.

#ifndef BACKENDS_CUDA_HOPPER_LOADER_H_
#define BACKENDS_CUDA_HOPPER_LOADER_H_

#include <cstdint>

#include "backends/cuda/hopper/pipeline.h"
#include "cuda.h"
#include "cute/arch/cluster_sm90.hpp"
#include "cute/arch/copy_sm80.hpp"
#include "cute/arch/copy_sm90_tma.hpp"

namespace moe::cuda::hopper {

// A or B. Past its ends it is zero.
struct Source {
  CUtensorMap slabs;  // By column, row and group.
  const char* data;
  uint32_t pitch;
  int cols;
  const int32_t* tokens;  // Of the plan's rows, if it is to be gathered.
};

// The rows of a slab that one thread copies a vector of.
class SlabRows {
 public:
  SlabRows() = default;
  // For `count` of the plan's rows, from `first`.
  __device__ SlabRows(const Source& source, int first, int count) {
    MOE_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const int row = first + RowInSlab(i);
      rows_[i] = RowInSlab(i) >= count      ? -1
                 : source.tokens == nullptr ? row
                                            : source.tokens[row];
    }
  }

  // Into kSlabs slabs, side by side.
  template <int kSlabs>
  __device__ void Copy(const Source& source, int first_col, Slab* slabs) const {
    const unsigned vector = threadIdx.x % Slab::kVectors;
    const int col = first_col + vector * kVector;
    const char* column = source.data + col * sizeof(BFloat16);
    MOE_UNROLL
    for (int i = 0; i < kCount; ++i) {
      // A copy of zeros does not use its address.
      const auto* row = reinterpret_cast<const uint4*>(
          column + uint64_t{static_cast<uint32_t>(rows_[i])} * source.pitch);
      MOE_UNROLL
      for (int slab = 0; slab < kSlabs; ++slab) {
        cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<uint4>::copy(
            row[slab * Slab::kVectors], slabs[slab].At(RowInSlab(i), vector),
            rows_[i] >= 0 && col + slab * kSide < source.cols);
      }
    }
  }

 private:
  static constexpr int kApart = kRoleThreads / Slab::kVectors;
  static constexpr int kCount = kSide / kApart;

  __device__ static int RowInSlab(int i) {
    return threadIdx.x % kRoleThreads / Slab::kVectors + i * kApart;
  }

  int rows_[kCount] = {};
};

template <Product kProduct, typename Memory>
class Loader {
 public:
  __device__ Loader(const Shape& shape, const Source& a, const Source& b,
                    Memory& memory, int ahead)
      : shape_(shape), a_(a), b_(b), memory_(memory), ahead_(ahead) {}

  __device__ void Run() {
    Schedule<kProduct> schedule(shape_);
    for (Tile tile = schedule.Next(); tile.height > 0;) {
      const Tile next = schedule.Next();
      if constexpr (kProduct == Product::kWeightGradient) {
        LoadAlongRows(tile, next);
      } else {
        LoadAcrossRows(tile, next);
      }
      tile = next;
    }
    // The block must outlive its copies.
    cute::cp_async_wait<0>();
  }

 private:
  // Calls request(source, slab, col, row, group) for this warp's share of the
  // slabs that the copy engine takes: at most one of A and one of B.
  template <typename Request>
  __device__ void ForWholeSlabs(const Tile& tile, int step, Stage& stage,
                                const Request& request) const {
    constexpr bool kOfWeights = kProduct == Product::kWeightGradient;
    const int k = step * kSide;
    if (kOfWeights && k + kSide > tile.depth) return;
    if (b_.tokens == nullptr) {
      const int n =
          tile.left + warp_ / 2 * shape_.second_pair + warp_ % 2 * kSide;
      if constexpr (kProduct == Product::kForward) {
        request(b_, stage.b[warp_], k, n, tile.group);
      } else if constexpr (kProduct == Product::kInputGradient) {
        request(b_, stage.b[warp_], n, k, tile.group);
      } else {
        request(b_, stage.b[warp_], n, tile.first_row + k, 0);
      }
    }
    if (a_.tokens == nullptr && warp_ * kSide < tile.height) {
      const int m = tile.top + warp_ * kSide;
      request(a_, stage.a[warp_], kOfWeights ? m : k,
              tile.first_row + (kOfWeights ? k : m), 0);
    }
  }

  // Waits for a free stage, and fills it. `copy` does the threads' part.
  template <typename Copy>
  __device__ void LoadStep(const Tile& tile, const Tile& next, int step,
                           const Copy& copy) {
    Stage& stage = memory_.stages[cursor_.stage];
    Barrier& loaded = memory_.loaded[cursor_.stage];
    auto* word = reinterpret_cast<uint64_t*>(&loaded);
    memory_.used[cursor_.stage].wait(cursor_.parity ^ 1);
    if (cute::elect_one_sync()) {
      uint32_t bytes = 0;
      ForWholeSlabs(tile, step, stage,
                    [&](auto&&...) { bytes += sizeof(Slab); });
      loaded.arrive_and_expect_tx(bytes);
      ForWholeSlabs(
          tile, step, stage,
          [&](const Source& source, Slab& slab, int col, int row, int group) {
            cute::SM90_TMA_LOAD_3D::copy(
                &source.slabs, word,
                static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL),
                &slab, col, row, group);
          });
    }
    __syncwarp();
    copy(stage);
    cutlass::arch::cpasync_barrier_arrive_noinc(word);
    cursor_.Advance();
    if (ahead_ > 0 && cute::elect_one_sync()) {
      const auto prefetch = [&](const Source& source, Slab&, int col, int row,
                                int group) {
        cute::SM90_TMA_LOAD_3D::PREFETCH::copy(&source.slabs, col, row, group);
      };
      const int later = step + ahead_ - tile.Steps();
      if (later < 0)
        ForWholeSlabs(tile, step + ahead_, stage, prefetch);
      else if (next.height > 0 && later < next.Steps())
        ForWholeSlabs(next, later, stage, prefetch);
    }
    __syncwarp();
  }

  // The group's rows are those of A, the same in every step.
  __device__ void LoadAcrossRows(const Tile& tile, const Tile& next) {
    const bool gathers = a_.tokens != nullptr;
    SlabRows rows[kSlabsDown];
    MOE_UNROLL
    for (int i = 0; i < kSlabsDown; ++i) {
      rows[i] = SlabRows(a_, tile.first_row + tile.top + i * kSide,
                         tile.height - i * kSide);
    }
#pragma unroll 1
    for (int step = 0; step < tile.Steps(); ++step) {
      LoadStep(tile, next, step, [&](Stage& stage) {
        MOE_UNROLL
        for (int i = 0; i < kSlabsDown; ++i) {
          if (gathers && i * kSide < tile.height)
            rows[i].template Copy<1>(a_, step * kSide, &stage.a[i]);
        }
      });
    }
  }

  // Each step takes the next of the group's rows, from A and from B.
  __device__ void LoadAlongRows(const Tile& tile, const Tile& next) {
#pragma unroll 1
    for (int step = 0; step < tile.Steps(); ++step) {
      const int count = tile.depth - step * kSide;
      const SlabRows of_a(a_, tile.first_row + step * kSide, count);
      const SlabRows of_b(b_, tile.first_row + step * kSide, count);
      LoadStep(tile, next, step, [&](Stage& stage) {
        if (a_.tokens != nullptr || count < kSide)
          of_a.Copy<kSlabsDown>(a_, tile.top, stage.a);
        if (b_.tokens != nullptr || count < kSide)
          of_b.Copy<kSlabsAcross>(b_, tile.left, stage.b);
      });
    }
  }

  const Shape& shape_;
  const Source& a_;
  const Source& b_;
  Memory& memory_;
  int ahead_;
  int warp_ = __shfl_sync(kAllLanes, WarpInRole(), 0);
  typename Memory::Cursor cursor_;
};

}  // namespace moe::cuda::hopper

#endif  // BACKENDS_CUDA_HOPPER_LOADER_H_

#include "backends/highway/kernels/tiles.h"

#include <cstdint>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/highway/kernels/tiles.cc"
#include "hwy/foreach_target.h"
// Per-target headers follow foreach_target.h.
#include "backends/highway/kernels/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moe::HWY_NAMESPACE {
namespace {

// Multiplies rows `first` to `first + kRows` by weights that are ready to use.
template <Arithmetic kArithmetic, int kRows>
HWY_NOINLINE void MultiplyTile(const BlockProduct& product, int64_t first) {
  const WordTag d;
  const int64_t stride = product.weight_stride;
  const uint32_t* const* inputs = product.inputs + first;
  const auto weights_at = [&](int64_t step, int64_t column) MOE_VECTOR_LAMBDA {
    return hn::Load(d, product.weights + step * stride + column);
  };
  RunTile<kArithmetic, kRows, true>(
      product, first, weights_at,
      [&](const auto& for_each_sum) MOE_VECTOR_LAMBDA {
        const uint32_t* weights = product.weights;
        const uint32_t* rows[kRows];
        HWY_UNROLL(6)
        for (int row = 0; row < kRows; ++row)
          rows[row] = inputs[row] + product.word;
        const auto step = [&](uint64_t word) MOE_VECTOR_LAMBDA {
          for_each_sum([&](int row, int vector, auto& sum) MOE_VECTOR_LAMBDA {
            sum = MultiplyAdd<kArithmetic>(
                hn::Load(d, weights + vector * LaneCount()),
                Broadcast(rows[row] + word), sum);
          });
          weights += stride;
        };

        // In each line's worth of steps, the ticks fetch a line of the next
        // tile's rows.
        const bool last = first + kRows == product.rows;
        const uint32_t* const* next_rows =
            last ? product.inputs : inputs + kRows;
        const int64_t next_word = last ? product.next_word : product.word;
        Prefetcher prefetcher = *product.prefetcher;
        const uint64_t steps = product.steps;
        uint64_t word = 0;
        for (; word + kStepsPerTick <= steps; word += kStepsPerTick) {
          prefetcher.Tick();
          if (kRows >= 4) {
            const uint32_t* const* pair = next_rows + (word / 2 & 6);
            __builtin_prefetch(pair[0] + next_word + word);
            __builtin_prefetch(pair[1] + next_word + word);
          }
          step(word);
          step(word + 1);
          step(word + 2);
          step(word + 3);
        }
        for (; word < steps; ++word) step(word);
        *product.prefetcher = prefetcher;
      });
}

template <Arithmetic kArithmetic>
void MultiplyBlock(const BlockProduct& product) {
  static constexpr void (*kTiles[kTileRows])(const BlockProduct&, int64_t) = {
      MultiplyTile<kArithmetic, 1>, MultiplyTile<kArithmetic, 2>,
      MultiplyTile<kArithmetic, 3>, MultiplyTile<kArithmetic, 4>,
      MultiplyTile<kArithmetic, 5>, MultiplyTile<kArithmetic, 6>};
  ForEachTileOfRows(product.rows, kTileRows, [&](int64_t first, int64_t count) {
    if (product.observer != nullptr) product.observer->Expect(first, count);
    kTiles[count - 1](product, first);
    if (product.observer != nullptr) product.observer->Finish(first, count);
  });
}

template <Arithmetic kArithmetic, bool kAvailable>
constexpr auto KernelIf() -> void (*)(const BlockProduct&) {
  if constexpr (kAvailable) return MultiplyBlock<kArithmetic>;
  return nullptr;
}

TileKernels GetTileKernels() {
  return {StripWidth(),
          {MultiplyBlock<Arithmetic::kF32>,
           KernelIf<Arithmetic::kBF16, kHasBf16Dot>(),
           KernelIf<Arithmetic::kInt8, kHasInt8Dot>(),
           KernelIf<Arithmetic::kInt16, !kHasInt8Dot>()}};
}

}  // namespace
}  // namespace moe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace moe {

HWY_EXPORT(GetTileKernels);

TileKernels TileKernels::ForThisCpu() {
  return HWY_DYNAMIC_DISPATCH(GetTileKernels)();
}

}  // namespace moe
#endif  // HWY_ONCE

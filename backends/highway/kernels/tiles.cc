#include "backends/highway/kernels/tiles.h"

#include <algorithm>
#include <cstdint>
#include <type_traits>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/highway/kernels/tiles.cc"
#include "hwy/foreach_target.h"
// Per-target headers follow foreach_target.h.
#include "backends/highway/kernels/target-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moe::HWY_NAMESPACE {
namespace {

// Input rows may be bf16, with no more alignment than that.
HWY_INLINE Words Broadcast(const uint32_t* word) {
  uint32_t value = 0;
  hwy::CopyBytes<sizeof value>(static_cast<const void*>(word), &value);
  return hn::Set(WordTag(), value);
}

// Multiplies rows `first` to `first + kRows`. The sums are named variables,
// since SVE vectors cannot form arrays.
template <Arithmetic kArithmetic, int kRows>
HWY_NOINLINE void MultiplyTile(const BlockProduct& product, int64_t first) {
  using Sum = hn::Vec<SumTag<kArithmetic>>;
  const FloatTag df;
  const WordTag dw;
  const Sum zero = hn::Zero(SumTag<kArithmetic>());
  Sum a0 = zero, a1 = zero, a2 = zero, a3 = zero, b0 = zero, b1 = zero,
      b2 = zero, b3 = zero;
  Sum c0 = zero, c1 = zero, c2 = zero, c3 = zero, d0 = zero, d1 = zero,
      d2 = zero, d3 = zero;
  Sum e0 = zero, e1 = zero, e2 = zero, e3 = zero, f0 = zero, f1 = zero,
      f2 = zero, f3 = zero;
  // Calls body(row, vector, sum) for each sum.
  const auto for_each_sum = [&](const auto& body) MOE_VECTOR_LAMBDA {
    const auto in_row = [&](int row, Sum& s0, Sum& s1, Sum& s2, Sum& s3)
                            MOE_VECTOR_LAMBDA {
                              if (row >= kRows) return;
                              body(row, 0, s0);
                              body(row, 1, s1);
                              if (kTileVectors == 2) return;
                              body(row, 2, s2);
                              body(row, 3, s3);
                            };
    in_row(0, a0, a1, a2, a3);
    in_row(1, b0, b1, b2, b3);
    in_row(2, c0, c1, c2, c3);
    in_row(3, d0, d1, d2, d3);
    in_row(4, e0, e1, e2, e3);
    in_row(5, f0, f1, f2, f3);
  };

  const uint32_t* const* inputs = product.inputs + first;
  const int64_t stride = product.weight_stride;
  const auto block_of = [&](int row) MOE_VECTOR_LAMBDA {
    return reinterpret_cast<const InputBlock*>(inputs[row] +
                                               product.input_block);
  };
  if constexpr (kArithmetic == Arithmetic::kInt8) {
    for (int i = 0; product.has_high_digits && i < InputBlock::kHighSteps;
         ++i) {
      for_each_sum([&](int row, int vector, Sum& sum) MOE_VECTOR_LAMBDA {
        const uint32_t* line =
            product.weights + block_of(row)->high_steps[i] * stride;
        sum = MultiplyAdd<kArithmetic>(
            hn::Load(dw, line + vector * LaneCount()),
            Broadcast(&block_of(row)->high_digits[i]), sum);
      });
    }
    for_each_sum([&](int row, int /*vector*/, Sum& sum) MOE_VECTOR_LAMBDA {
      sum = hn::Add(hn::ShiftLeft<InputBlock::kHighShift>(sum),
                    hn::Set(SumTag<kArithmetic>(), block_of(row)->correction));
    });
  }

  const uint32_t* weights = product.weights;
  const auto step = [&](int64_t word) MOE_VECTOR_LAMBDA {
    for_each_sum([&](int row, int vector, Sum& sum) MOE_VECTOR_LAMBDA {
      sum =
          MultiplyAdd<kArithmetic>(hn::Load(dw, weights + vector * LaneCount()),
                                   Broadcast(inputs[row] + word), sum);
    });
    weights += stride;
  };

  // Each tick also fetches part of a line of the next tile's rows.
  const bool last = first + kRows == product.rows;
  const uint32_t* const* next_inputs = last ? product.inputs : inputs + kRows;
  const int64_t next_offset = last ? product.next_word - product.word : 0;
  Prefetcher prefetcher = *product.prefetcher;
  int64_t word = product.word;
  const int64_t end = word + product.steps;
  for (; word + kStepsPerTick <= end; word += kStepsPerTick) {
    prefetcher.Tick();
    if (kRows > 2) {
      const int64_t pair = word / kStepsPerTick % 4 * 2 % kTileRows;
      __builtin_prefetch(next_inputs[pair] + word + next_offset);
      __builtin_prefetch(next_inputs[pair + 1] + word + next_offset);
    }
    step(word);
    step(word + 1);
    step(word + 2);
    step(word + 3);
  }
  for (; word < end; ++word) step(word);
  *product.prefetcher = prefetcher;

  float* const* sums = product.sums + first;
  const int64_t column = product.column;
  const float* column_scales = product.column_scales;
  const auto store = [&](auto accumulate, auto scaled) MOE_VECTOR_LAMBDA {
    for_each_sum([&](int row, int vector, Sum& sum) MOE_VECTOR_LAMBDA {
      float* to = sums[row] + column + vector * LaneCount();
      Floats value = hn::Zero(df);
      if constexpr (IsInteger(kArithmetic)) {
        value =
            hn::Mul(hn::ConvertTo(df, sum), hn::Set(df, block_of(row)->scale));
      } else {
        value = sum;
      }
      if (scaled) {
        const Floats scale =
            hn::LoadU(df, column_scales + vector * LaneCount());
        value = accumulate ? hn::MulAdd(value, scale, hn::LoadU(df, to))
                           : hn::Mul(value, scale);
      } else if (accumulate) {
        value = hn::Add(value, hn::LoadU(df, to));
      }
      hn::StoreU(value, df, to);
    });
  };
  const auto store_scaled = [&](auto scaled) MOE_VECTOR_LAMBDA {
    if (product.accumulate) {
      store(std::true_type(), scaled);
    } else {
      store(std::false_type(), scaled);
    }
  };
  if (IsInteger(kArithmetic) || column_scales != nullptr) {
    store_scaled(std::true_type());
  } else {
    store_scaled(std::false_type());
  }
}

// Splits the rows evenly, since a tile of one or two rows is mostly latency.
template <Arithmetic kArithmetic>
void MultiplyBlock(const BlockProduct& product) {
  static constexpr void (*kTiles[kTileRows])(const BlockProduct&, int64_t) = {
      MultiplyTile<kArithmetic, 1>, MultiplyTile<kArithmetic, 2>,
      MultiplyTile<kArithmetic, 3>, MultiplyTile<kArithmetic, 4>,
      MultiplyTile<kArithmetic, 5>, MultiplyTile<kArithmetic, 6>};
  const int64_t tiles = CeilDiv(product.rows, kTileRows);
  const int64_t least = product.rows / tiles;
  const int64_t longer_tiles = product.rows % tiles;
  for (int64_t tile = 0, first = 0; tile < tiles; ++tile) {
    const int64_t count = least + (tile < longer_tiles ? 1 : 0);
    if (product.observer != nullptr) product.observer->Expect(first, count);
    kTiles[count - 1](product, first);
    if (product.observer != nullptr) product.observer->Finish(first, count);
    first += count;
  }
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

#include "moe/kernels/tiles.h"

#include <algorithm>
#include <cstdint>

#include "moe/kernels/cpu.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "moe/kernels/tiles.cc"
#include "hwy/foreach_target.h"
// Per-target headers follow foreach_target.h.
#include "moe/kernels/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moe::HWY_NAMESPACE {
namespace {

constexpr int64_t kStepsPerTick = 4;

using DoubleWordTag = hn::Repartition<uint64_t, FloatTag>;

// kByteMatrix takes two steps of two rows and two columns. So of each pair of
// rows, the first one's sums take the lower two columns of every four, and the
// second one's the upper two. An odd last row goes by dot products.
template <int kRows, typename ForEachSum>
HWY_INLINE void MultiplyTwoSteps(const uint32_t* weights, int64_t stride,
                                 const uint32_t* const* rows, uint64_t word,
                                 const ForEachSum& for_each_sum) {
  const WordTag d;
  const auto two_words = [&](int row) MOE_VECTOR_LAMBDA {
    uint64_t words = 0;
    hwy::CopyBytes<sizeof words>(rows[row] + word, &words);
    return hn::Set(DoubleWordTag(), words);
  };
  for_each_sum([&](int row, int vector, Ints& sum) MOE_VECTOR_LAMBDA {
    const Words early = hn::Load(d, weights + vector * LaneCount());
    const Words late = hn::Load(d, weights + stride + vector * LaneCount());
    if ((row | 1) == kRows) {
      sum = MultiplyAdd<Instruction::kByteDot>(
          early, Broadcast(rows[row] + word), sum);
      sum = MultiplyAdd<Instruction::kByteDot>(
          late, Broadcast(rows[row] + word + 1), sum);
      return;
    }
    sum = MultiplyAdd<Instruction::kByteMatrix>(
        row % 2 == 0 ? hn::InterleaveLower(d, early, late)
                     : hn::InterleaveUpper(d, early, late),
        hn::BitCast(d, hn::InterleaveLower(DoubleWordTag(), two_words(row & ~1),
                                           two_words(row | 1))),
        sum);
  });
}

// Gives each row of MultiplyTwoSteps its own sums.
template <typename ForEachSum>
HWY_INLINE void SeparatePairsOfRows(const ForEachSum& for_each_sum) {
  const DoubleWordTag d;
  for_each_sum([&](int row, int vector, Ints& lower) MOE_VECTOR_LAMBDA {
    if (row % 2 != 0) return;
    for_each_sum([&](int next, int same, Ints& upper) MOE_VECTOR_LAMBDA {
      if (next != row + 1 || same != vector) return;
      const auto a = hn::BitCast(d, lower);
      const auto b = hn::BitCast(d, upper);
      lower = hn::BitCast(IntTag(), hn::InterleaveLower(d, a, b));
      upper = hn::BitCast(IntTag(), hn::InterleaveUpper(d, a, b));
    });
  });
}

// Multiplies rows `first` to `first + kRows` by weights that are ready to use.
template <Instruction kInstruction, bool kWidens, int kRows, int kVectors>
HWY_NOINLINE void MultiplyTile(const BlockProduct& product, int64_t first) {
  constexpr bool kByMatrices = kInstruction == Instruction::kByteMatrix;
  const WordTag d;
  const int64_t stride = product.weight_stride;
  const uint32_t* const* inputs = product.inputs + first;
  RunTile<SumTag<kInstruction>, kRows, kVectors>(
      product, first, [&](const auto& for_each_sum) MOE_VECTOR_LAMBDA {
        const uint32_t* weights = product.weights;
        if constexpr (IsInteger(kInstruction) && kHasWideLookup) {
          StartByteSums<kInstruction>(
              product, first, for_each_sum,
              [&](int64_t step, int64_t column) MOE_VECTOR_LAMBDA {
                return hn::Load(d, weights + step * stride + column);
              });
        } else if constexpr (IsInteger(kInstruction)) {
          StartByteSums<kInstruction>(product, first, for_each_sum, nullptr);
        }
        const uint32_t* rows[kRows];
        HWY_UNROLL(6)
        for (int row = 0; row < kRows; ++row)
          rows[row] = inputs[row] + product.word;
        const auto step = [&](uint64_t word, bool odd) MOE_VECTOR_LAMBDA {
          if constexpr (kByMatrices) {
            // Bytes come in blocks with an even number of steps.
            if (!odd)
              MultiplyTwoSteps<kRows>(weights, stride, rows, word,
                                      for_each_sum);
          } else {
            for_each_sum([&](int row, int vector, auto& sum) MOE_VECTOR_LAMBDA {
              Words words = hn::Load(d, weights + vector * LaneCount());
              if (kWidens) {
                words = odd ? hn::And(words, hn::Set(d, 0xFFFF0000U))
                            : hn::ShiftLeft<16>(words);
              }
              sum = MultiplyAdd<kInstruction>(words,
                                              Broadcast(rows[row] + word), sum);
            });
            // Loading the words again saves two registers.
            if (kWidens) asm("" : "+r"(weights));
          }
          if (odd || !kWidens) weights += stride;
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
          step(word, false);
          step(word + 1, true);
          step(word + 2, false);
          step(word + 3, true);
        }
        if constexpr (!IsInteger(kInstruction)) {
          for (; word < steps; ++word) step(word, word % 2 == 1);
        }
        if constexpr (kByMatrices) SeparatePairsOfRows(for_each_sum);
        *product.prefetcher = prefetcher;
      });
}

template <Instruction kInstruction, bool kWidens = false>
void MultiplyStrips(BlockProduct product) {
  // Integers lie strip by strip, so they cannot have wide tiles.
  constexpr bool kMayBeWide = !IsInteger(kInstruction);
  const bool wide =
      kMayBeWide && product.rows <= 2 && product.columns == kPanel;
  const int64_t width =
      wide ? WideTileVectors(product.rows) * LaneCount() : StripWidth();
  const int64_t strips = product.columns / width;
  product.prefetcher->Pace(
      product.prefetch_bytes,
      strips * CeilDiv(product.rows, kTileRows) *
          std::max<int64_t>(product.steps / kStepsPerTick, 1));
  for (int64_t left = strips; left > 0; --left) {
    ForEachTileOfRows(
        product.rows, kTileRows, [&](int64_t first, int64_t count) {
          Observed(left == 1 ? product.observer : nullptr, first, count, [&] {
            WithRowCount<1, kTileRows>(count, [&](auto rows) {
              constexpr int kWide =
                  kMayBeWide ? WideTileVectors(rows) : kTileVectors;
              if (wide)
                return MultiplyTile<kInstruction, kWidens, rows, kWide>(product,
                                                                        first);
              MultiplyTile<kInstruction, kWidens, rows, kTileVectors>(product,
                                                                      first);
            });
          });
        });
    product.weights += width;
    product.column += width;
    if (product.column_scales != nullptr) product.column_scales += width;
  }
}

auto GetMultiplyBlock() -> void (*)(Instruction, const BlockProduct&) {
  return MultiplyBlock;
}

}  // namespace

void MultiplyBlock(Instruction instruction, const BlockProduct& product) {
  if constexpr (kMayLackBF16Dot) {
    if (product.widens_bf16)
      return MultiplyStrips<Instruction::kF32, kMayLackBF16Dot>(product);
  }
  ForEachInstruction([&](auto built) {
    // Its sums would overflow within a block.
    if constexpr (built != Instruction::kBytePairs) {
      if (built == instruction) MultiplyStrips<built>(product);
    }
  });
}

}  // namespace moe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace moe {

HWY_EXPORT(GetMultiplyBlock);

Tiles Tiles::For(DType type) {
  Tiles tiles;
  if (type == DType::kBF16 && CanUse(kHasBF16Dot))
    tiles.instruction_ = Instruction::kBF16Dot;
  tiles.multiply_ = HWY_DYNAMIC_DISPATCH(GetMultiplyBlock)();
  return tiles;
}

}  // namespace moe
#endif  // HWY_ONCE

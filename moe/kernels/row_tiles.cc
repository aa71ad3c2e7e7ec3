#include "moe/kernels/row_tiles.h"

#include <algorithm>
#include <cstdint>
#include <type_traits>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "moe/kernels/row_tiles.cc"
#include "hwy/foreach_target.h"
// Per-target headers follow foreach_target.h.
#include "moe/kernels/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moe::HWY_NAMESPACE {
namespace {

// The sums, the inputs and one vector of weights fill the registers.
constexpr int kDotRows = HWY_REGISTERS == 32 ? 6 : 3;
constexpr int64_t kStepsPerTick = 2;

// One step's operand, from `count` values of type T, and zeros.
template <Instruction kInstruction, typename T, bool kWhole>
HWY_INLINE Words LoadStep(const void* row, int64_t first, int64_t count) {
  const auto load = [&](auto d) MOE_VECTOR_LAMBDA {
    const auto* from = static_cast<const hn::TFromD<decltype(d)>*>(row) + first;
    return kWhole ? hn::LoadU(d, from) : hn::LoadN(d, from, count);
  };
  if constexpr (kInstruction == Instruction::kBF16Dot) {
    return hn::BitCast(WordTag(), load(Uint16Tag()));
  } else if constexpr (std::is_same_v<T, float>) {
    return hn::BitCast(WordTag(), load(FloatTag()));
  } else {
    return hn::BitCast(
        WordTag(),
        hn::PromoteTo(FloatTag(),
                      hn::BitCast(hn::Rebind<T, FloatTag>(),
                                  load(hn::Rebind<uint16_t, FloatTag>()))));
  }
}

// Adds the sum of each vector's lanes to the four floats at `sums`.
HWY_INLINE void AddLanes(Floats a, Floats b, Floats c, Floats d, float* sums) {
  const FloatTag df;
  const auto fold = [](auto tag, Floats x, Floats y) MOE_VECTOR_LAMBDA {
    const auto u = hn::BitCast(tag, x), v = hn::BitCast(tag, y);
    return hn::Add(hn::BitCast(FloatTag(), hn::InterleaveLower(tag, u, v)),
                   hn::BitCast(FloatTag(), hn::InterleaveUpper(tag, u, v)));
  };
  HWY_ALIGN float quarters[kMostLanes];
  hn::Store(fold(hn::Repartition<uint64_t, FloatTag>(), fold(df, a, b),
                 fold(df, c, d)),
            df, quarters);
  const hn::Full128<float> four;
  auto total = hn::LoadU(four, sums);
  for (int64_t i = 0; i < LaneCount(); i += 4)
    total = hn::Add(total, hn::Load(four, quarters + i));
  hn::StoreU(total, four, sums);
}

template <Instruction kInstruction, typename Weight, int kRows>
HWY_NOINLINE void MultiplyTile(const RowDots& dots, int64_t first_row) {
  using Input =
      std::conditional_t<kInstruction == Instruction::kF32, float, BFloat16>;
  const int64_t per_step = LaneCount() * ValuesPerWord(kInstruction);
  const int64_t count = dots.count;
  const Input* inputs[kRows];
  HWY_UNROLL(6)
  for (int row = 0; row < kRows; ++row) {
    inputs[row] = reinterpret_cast<const Input*>(dots.inputs[first_row + row]) +
                  dots.first;
  }
  const void* const weights[] = {dots.weights[0], dots.weights[1],
                                 dots.weights[2], dots.weights[3]};
  const Floats zero = hn::Zero(FloatTag());
  WithTile<kDotOutputs, kRows>(
      zero, [&](const auto& for_each_sum) MOE_VECTOR_LAMBDA {
        const auto step = [&](int64_t i, auto whole) MOE_VECTOR_LAMBDA {
          WithVectors<kRows>(
              hn::Zero(WordTag()),
              [&](const auto& for_each_input) MOE_VECTOR_LAMBDA {
                for_each_input([&](int row, Words& input) MOE_VECTOR_LAMBDA {
                  input = InOrder(LoadStep<kInstruction, Input, whole>(
                      inputs[row], i, count - i));
                });
                Words weight = hn::Zero(WordTag());
                for_each_sum([&](int output, int row,
                                 Floats& sum) MOE_VECTOR_LAMBDA {
                  if (row == 0) {
                    weight = InOrder(LoadStep<kInstruction, Weight, whole>(
                        weights[output], i, count - i));
                  }
                  for_each_input([&](int same, Words& input) MOE_VECTOR_LAMBDA {
                    if (same == row)
                      sum = MultiplyAdd<kInstruction>(weight, input, sum);
                  });
                });
              });
        };
        Prefetcher prefetcher = *dots.prefetcher;
        int64_t i = 0;
        for (; i + kStepsPerTick * per_step <= count;
             i += kStepsPerTick * per_step) {
          prefetcher.Tick();
          step(i, std::true_type());
          step(i + per_step, std::true_type());
        }
        for (; i < count; i += per_step) step(i, std::false_type());
        *dots.prefetcher = prefetcher;

        HWY_UNROLL(6)
        for (int wanted = 0; wanted < kRows; ++wanted) {
          Floats a = zero, b = zero, c = zero, d = zero;
          for_each_sum([&](int output, int row, Floats& sum) MOE_VECTOR_LAMBDA {
            if (row == wanted)
              (output < 2 ? (output == 0 ? a : b) : (output == 2 ? c : d)) =
                  sum;
          });
          AddLanes(a, b, c, d, dots.sums[first_row + wanted] + dots.column);
        }
      });
}

template <Instruction kInstruction, typename Weight>
void MultiplyTiles(const RowDots& dots) {
  const int64_t per_tick =
      kStepsPerTick * LaneCount() * ValuesPerWord(kInstruction);
  dots.prefetcher->Pace(dots.prefetch_bytes,
                        CeilDiv(dots.rows, kDotRows) *
                            std::max<int64_t>(dots.count / per_tick, 1));
  ForEachTileOfRows(dots.rows, kDotRows, [&](int64_t first, int64_t count) {
    WithRowCount<1, kDotRows>(count, [&](auto rows) {
      MultiplyTile<kInstruction, Weight, rows>(dots, first);
    });
  });
}

void MultiplyInF32(const RowDots& dots) {
  switch (dots.weight_type) {
    case Scalar::kF32:
      return MultiplyTiles<Instruction::kF32, float>(dots);
    case Scalar::kBF16:
      return MultiplyTiles<Instruction::kF32, BFloat16>(dots);
    case Scalar::kF16:
      return MultiplyTiles<Instruction::kF32, hwy::float16_t>(dots);
  }
}

RowTiles GetRowTiles(Instruction instruction) {
  RowTiles tiles = {MultiplyInF32, kDotRows,
                    LaneCount() * ValuesPerWord(instruction)};
  ForEachBuilt<Instruction::kBF16Dot>([&](auto built) {
    if (built == instruction) tiles.multiply = MultiplyTiles<built, BFloat16>;
  });
  return tiles;
}

}  // namespace
}  // namespace moe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace moe {

HWY_EXPORT(GetRowTiles);

RowTiles RowTiles::For(Instruction instruction) {
  return HWY_DYNAMIC_DISPATCH(GetRowTiles)(instruction);
}

}  // namespace moe
#endif  // HWY_ONCE

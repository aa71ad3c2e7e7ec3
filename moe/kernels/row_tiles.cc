#include "moe/kernels/row_tiles.h"

#include <algorithm>
#include <cstddef>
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

// The sums, and a vector for each line of the shorter side, fill the registers.
constexpr int kDotRows = HWY_REGISTERS == 32 ? 6 : 3;
// How many bytes a lone tile prefetches ahead in each of its lines.
constexpr int64_t kLead = 1280;

// One step's operand, from `count` values of type T, and zeros.
template <Instruction kInstruction, typename T, bool kWhole>
HWY_INLINE Words LoadStep(const void* row, int64_t first, int64_t count) {
  const auto load = [&](auto d) MOE_VECTOR_LAMBDA {
    const auto* from = static_cast<const hn::TFromD<decltype(d)>*>(row) + first;
    return kWhole ? hn::LoadU(d, from) : hn::LoadN(d, from, count);
  };
  if constexpr (kInstruction == Instruction::kBF16Dot &&
                std::is_same_v<T, float>) {
    const auto half = [&](int64_t skip) MOE_VECTOR_LAMBDA {
      return hn::BitCast(FloatTag(), LoadStep<Instruction::kF32, float, kWhole>(
                                         row, first + skip,
                                         std::max<int64_t>(count - skip, 0)));
    };
    return hn::BitCast(
        WordTag(), hn::OrderedDemote2To(hn::Repartition<BFloat16, FloatTag>(),
                                        half(0), half(LaneCount())));
  } else if constexpr (kInstruction == Instruction::kBF16Dot) {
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

// The sum of each vector's lanes.
HWY_INLINE hn::Vec<hn::Full128<float>> SumLanes(Floats a, Floats b, Floats c,
                                                Floats d) {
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
  auto total = hn::Load(four, quarters);
  for (int64_t i = 4; i < LaneCount(); i += 4)
    total = hn::Add(total, hn::Load(four, quarters + i));
  return total;
}

// Deals out the next call's weights in the order in which they lie, a line in
// as many pieces as there are tiles.
class Pieces {
 public:
  Pieces(const RowDots& dots, int64_t line_bytes, int64_t tiles)
      : line_(dots.next_weights),
        pitch_(dots.pitch),
        tiles_(tiles),
        bytes_(line_bytes / tiles) {}

  int64_t tiles() const { return tiles_; }
  const std::byte* Next() {
    const std::byte* piece = line_ + part_ * bytes_;
    if (++part_ == tiles_) {
      part_ = 0;
      line_ += pitch_;
    }
    return piece;
  }

 private:
  const std::byte* line_;
  int64_t pitch_;
  int64_t tiles_;
  int64_t bytes_;
  int64_t part_ = 0;
};

// A lone tile is bound by memory, which serves long runs best. So its four
// lines lie far apart, and at the next turn each goes on into its neighbour.
// Several tiles find their weights in L2, and fetch the next call's meanwhile.
template <Instruction kInstruction, typename Weight, int kRows, bool kAlone>
HWY_NOINLINE void MultiplyTile(const RowDots& dots, int64_t first_row,
                               int64_t turn, Pieces& pieces) {
  const int64_t turns = CeilDiv(dots.outputs, kDotOutputs);
  const int64_t first_output = kAlone ? turn : turn * kDotOutputs;
  const int64_t spacing = kAlone ? turns : 1;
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
  const std::byte* weights[kDotOutputs];
  HWY_UNROLL(4)
  for (int i = 0; i < kDotOutputs; ++i) {
    weights[i] =
        dots.weights +
        std::min(first_output + i * spacing, dots.outputs - 1) * dots.pitch;
  }

  // The shorter side is held in registers while the longer one passes.
  constexpr bool kHoldsRows = kRows < kDotOutputs;
  constexpr int kHeld = kHoldsRows ? kRows : kDotOutputs;
  constexpr int kPassing = kHoldsRows ? kDotOutputs : kRows;
  const Floats zero = hn::Zero(FloatTag());
  WithTile<kPassing, kHeld>(zero, [&](const auto&
                                          for_each_sum) MOE_VECTOR_LAMBDA {
    const auto step = [&](int64_t i, auto whole) MOE_VECTOR_LAMBDA {
      const auto load = [&](bool row, int index) MOE_VECTOR_LAMBDA {
        return InOrder(row ? LoadStep<kInstruction, Input, whole>(
                                 inputs[index % kRows], i, count - i)
                           : LoadStep<kInstruction, Weight, whole>(
                                 weights[index % kDotOutputs], i, count - i));
      };
      WithVectors<kHeld>(
          hn::Zero(WordTag()),
          [&](const auto& for_each_held) MOE_VECTOR_LAMBDA {
            for_each_held([&](int index, Words& held) MOE_VECTOR_LAMBDA {
              held = load(kHoldsRows, index);
            });
            Words passing = hn::Zero(WordTag());
            for_each_sum([&](int line, int index,
                             Floats& sum) MOE_VECTOR_LAMBDA {
              if (index == 0) passing = load(!kHoldsRows, line);
              for_each_held([&](int same, Words& held) MOE_VECTOR_LAMBDA {
                if (same == index)
                  sum = InOrder(MultiplyAdd<kInstruction>(passing, held, sum));
              });
            });
          });
    };
    // The steps that take a cache line of weights, or the one that takes more.
    const int64_t step_bytes = per_step * sizeof(Weight);
    const int64_t steps = std::max<int64_t>(64 / step_bytes, 1);
    int64_t i = 0;
    const auto run_to = [&](int64_t end,
                            const auto& prefetch) MOE_VECTOR_LAMBDA {
      while (i + steps * per_step <= end) {
        prefetch();
        HWY_UNROLL(4)
        for (int64_t s = 0; s < steps; ++s, i += per_step)
          step(i, std::true_type());
      }
    };
    if constexpr (kAlone) {
      intptr_t distance = kLead;
      const auto prefetch = [&]() MOE_VECTOR_LAMBDA {
        HWY_UNROLL(4)
        for (const std::byte* line : weights)
          PrefetchBytes(line + distance, steps * step_bytes);
        distance += steps * step_bytes;
      };
      run_to(count - kLead / int64_t{sizeof(Weight)}, prefetch);
      distance = turn + 1 < turns
                     ? dots.pitch
                     : reinterpret_cast<intptr_t>(dots.next_weights) -
                           reinterpret_cast<intptr_t>(weights[0]);
      run_to(count, prefetch);
    } else {
      const int64_t advance =
          CeilDiv(kDotOutputs * steps * step_bytes, pieces.tiles());
      for (int64_t quarter = 1; quarter <= kDotOutputs; ++quarter) {
        const std::byte* ahead = pieces.Next();
        run_to(count * quarter / kDotOutputs, [&]() MOE_VECTOR_LAMBDA {
          // Enough for two tiles, which have half of the weights each to fetch.
          PrefetchBytes(ahead, 2 * steps * step_bytes);
          ahead += advance;
        });
      }
    }
    for (; i < count; i += per_step) step(i, std::false_type());

    HWY_UNROLL(6)
    for (int wanted = 0; wanted < kRows; ++wanted) {
      Floats a = zero, b = zero, c = zero, d = zero;
      for_each_sum([&](int line, int index, Floats& sum) MOE_VECTOR_LAMBDA {
        const int output = kHoldsRows ? line : index;
        if ((kHoldsRows ? index : line) == wanted)
          (output < 2 ? (output == 0 ? a : b) : (output == 2 ? c : d)) = sum;
      });
      const hn::Full128<float> four;
      const auto totals = SumLanes(a, b, c, d);
      float* sums = dots.sums[first_row + wanted] + dots.column + first_output;
      if (!kAlone) {
        hn::StoreU(hn::Add(hn::LoadU(four, sums), totals), four, sums);
      } else {
        alignas(16) float each[kDotOutputs];
        hn::Store(totals, four, each);
        for (int64_t o = 0; o < kDotOutputs; ++o) sums[o * spacing] += each[o];
      }
    }
  });
}

template <Instruction kInstruction, typename Weight>
void MultiplyTiles(const RowDots& dots) {
  const int64_t turns = CeilDiv(dots.outputs, kDotOutputs);
  const int64_t tiles = CeilDiv(dots.rows, kDotRows);
  Pieces pieces(dots, dots.count * sizeof(Weight), tiles);
  const auto run = [&](auto rows, auto alone, int64_t first) {
    for (int64_t turn = 0; turn < turns; ++turn)
      MultiplyTile<kInstruction, Weight, rows, alone>(dots, first, turn,
                                                      pieces);
  };
  if (tiles == 1) {
    return WithRowCount<1, kDotRows>(
        dots.rows, [&](auto rows) { run(rows, std::true_type(), 0); });
  }
  ForEachTileOfRows(dots.rows, kDotRows, [&](int64_t first, int64_t count) {
    WithRowCount<(kDotRows + 1) / 2, kDotRows>(
        count, [&](auto rows) { run(rows, std::false_type(), first); });
  });
}

template <Instruction kInstruction>
void MultiplyInBf16(const RowDots& dots) {
  if (dots.weight_type == Scalar::kF32)
    return MultiplyTiles<kInstruction, float>(dots);
  MultiplyTiles<kInstruction, BFloat16>(dots);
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
  RowTiles tiles = {MultiplyInF32, LaneCount() * ValuesPerWord(instruction)};
  ForEachBuilt<Instruction::kBF16Dot>([&](auto built) {
    if (built == instruction) tiles.multiply = MultiplyInBf16<built>;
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

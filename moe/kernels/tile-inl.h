// A tile of sums in registers, from zero to its scaled store. What is
// multiplied in between is up to the caller.

#if defined(MOE_KERNELS_TILE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef MOE_KERNELS_TILE_INL_H_
#undef MOE_KERNELS_TILE_INL_H_
#else
#define MOE_KERNELS_TILE_INL_H_
#endif

#include <algorithm>
#include <cstdint>
#include <type_traits>
#include <utility>

#include "moe/kernels/instructions-inl.h"
#include "moe/kernels/panel.h"
#include "moe/kernels/tiles.h"

HWY_BEFORE_NAMESPACE();
namespace moe::HWY_NAMESPACE {

inline constexpr int kTileVectors = HWY_REGISTERS / 8;

// The columns of a panel that one tile covers.
HWY_INLINE HWY_LANES_CONSTEXPR int64_t StripWidth() {
  return kTileVectors * LaneCount();
}

// With one or two rows, a strip has too few sums to hide the latency of a
// multiply-add, so their tile is wider, up to a whole panel.
constexpr int WideTileVectors(int64_t rows) {
  const int most = kPanel / hn::MaxLanes(FloatTag());
  return std::clamp(rows <= 2 ? 8 / static_cast<int>(rows) : 0, kTileVectors,
                    most);
}

// For Kernel::streaming_lead: what arrives from memory during one miss, and for
// vectors that are narrower than a cache line some more, since they take the
// weights less evenly.
inline constexpr int64_t kStreamingLead =
    hn::MaxLanes(FloatTag()) == kMostLanes ? 4 << 10 : 10 << 10;

// Runs `product` on this target. It is in tiles.cc, to be compiled once.
void MultiplyBlock(Instruction instruction, const BlockProduct& product);

// Input rows may be bf16, with no more alignment than that.
HWY_INLINE Words Broadcast(const uint32_t* word) {
  uint32_t value = 0;
  hwy::CopyBytes<sizeof value>(static_cast<const void*>(word), &value);
  return hn::Set(WordTag(), value);
}

template <int kIndex, int kCount, typename Visit, typename V>
HWY_INLINE void VisitIfBelow(const Visit& visit, V& vector) {
  if constexpr (kIndex < kCount)
    visit(std::integral_constant<int, kIndex>(), vector);
}

template <int kCount, typename Visit, int... kIndices, typename... V>
HWY_INLINE void VisitFirst(const Visit& visit,
                           std::integer_sequence<int, kIndices...> /*unused*/,
                           V&... vectors) {
  (VisitIfBelow<kIndices, kCount>(visit, vectors), ...);
}

// Stands in for an array of `kCount` vectors, which SVE does not allow. Calls
// body(for_each), where for_each(visit) calls visit(index, vector) for each,
// with the index a constant.
template <int kCount, typename V, typename Body>
HWY_INLINE void WithVectors(V start, const Body& body) {
  constexpr int kMost = 24;
  static_assert(kCount <= kMost);
  V a0 = start, a1 = start, a2 = start, a3 = start, a4 = start, a5 = start,
    b0 = start, b1 = start, b2 = start, b3 = start, b4 = start, b5 = start,
    c0 = start, c1 = start, c2 = start, c3 = start, c4 = start, c5 = start,
    d0 = start, d1 = start, d2 = start, d3 = start, d4 = start, d5 = start;
  body([&](const auto& visit) MOE_VECTOR_LAMBDA {
    VisitFirst<kCount>(visit, std::make_integer_sequence<int, kMost>(), a0, a1,
                       a2, a3, a4, a5, b0, b1, b2, b3, b4, b5, c0, c1, c2, c3,
                       c4, c5, d0, d1, d2, d3, d4, d5);
  });
}

// The same for a tile: for_each(visit) calls visit(row, vector, sum).
template <int kRows, int kVectors, typename V, typename Body>
HWY_INLINE void WithTile(V start, const Body& body) {
  WithVectors<kRows * kVectors>(start, [&](const auto& each) MOE_VECTOR_LAMBDA {
    body([&](const auto& visit) MOE_VECTOR_LAMBDA {
      each([&](int index, V& sum) MOE_VECTOR_LAMBDA {
        visit(index / kVectors, index % kVectors, sum);
      });
    });
  });
}

HWY_INLINE const InputBlock& InputBlockOf(const BlockProduct& product,
                                          int64_t row) {
  return *reinterpret_cast<const InputBlock*>(product.inputs[row] +
                                              product.notes);
}

// Starts the sums of kByteDot or kWidenedBytes over a whole block. For high
// digits, weights_at(step, column) gives single vectors; else it is nullptr.
template <Instruction kInstruction, typename ForEachSum, typename WeightsAt>
HWY_INLINE void StartByteSums(const BlockProduct& product, int64_t first,
                              const ForEachSum& for_each_sum,
                              const WeightsAt& weights_at) {
  if constexpr (!std::is_null_pointer_v<WeightsAt>) {
    for (int i = 0; product.has_high_digits && i < InputBlock::kHighSteps;
         ++i) {
      for_each_sum([&](int row, int vector, Ints& sum) MOE_VECTOR_LAMBDA {
        const InputBlock& block = InputBlockOf(product, first + row);
        sum = MultiplyAdd<kInstruction>(
            weights_at(block.high_steps[i], vector * LaneCount()),
            Broadcast(&block.high_digits[i]), sum);
      });
    }
  }
  if constexpr (!kSignedWeights) {
    for_each_sum([&](int row, int /*vector*/, Ints& sum) MOE_VECTOR_LAMBDA {
      sum = hn::Add(
          hn::ShiftLeft<InputBlock::kHighShift>(sum),
          hn::Set(IntTag(), InputBlockOf(product, first + row).correction));
    });
  }
}

// Rows `first` to `first + kRows` of `product`, from its `column`.
// multiply(for_each_sum) runs the steps. Integer sums take the inputs' scales.
template <typename D, int kRows, int kVectors, typename Multiply>
HWY_INLINE void RunTile(const BlockProduct& product, int64_t first,
                        const Multiply& multiply) {
  using Sum = hn::Vec<D>;
  constexpr bool kInteger = std::is_same_v<D, IntTag>;
  const FloatTag df;
  WithTile<kRows, kVectors>(
      hn::Zero(D()), [&](const auto& for_each_sum) MOE_VECTOR_LAMBDA {
        if constexpr (!kInteger) {
          if (product.resume) {
            for_each_sum([&](int row, int vector, Sum& sum) MOE_VECTOR_LAMBDA {
              sum = hn::LoadU(df, product.sums[first + row] + product.column +
                                      vector * LaneCount());
            });
          }
        }

        multiply(for_each_sum);

        // Read before any store, which could alias them for all that the
        // compiler knows.
        float* sums[kRows];
        float row_scales[kRows];
        HWY_UNROLL(6)
        for (int row = 0; row < kRows; ++row) {
          sums[row] = product.sums[first + row] + product.column;
          row_scales[row] =
              kInteger ? InputBlockOf(product, first + row).scale : 1;
        }

        const float* column_scales = product.column_scales;
        const auto store = [&](auto accumulate, auto scaled) MOE_VECTOR_LAMBDA {
          for_each_sum([&](int row, int vector, Sum& sum) MOE_VECTOR_LAMBDA {
            float* to = sums[row] + vector * LaneCount();
            Floats value = hn::Zero(df);
            if constexpr (kInteger) {
              value =
                  hn::Mul(hn::ConvertTo(df, sum), hn::Set(df, row_scales[row]));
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
        if (kInteger || column_scales != nullptr) {
          store_scaled(std::true_type());
        } else {
          store_scaled(std::false_type());
        }
      });
}

// Calls body(rows), with `count`, which is from kLeast to kMost, as a constant.
template <int kLeast, int kMost, typename Body>
HWY_INLINE void WithRowCount(int64_t count, const Body& body) {
  if constexpr (kLeast < kMost) {
    if (count < kMost) return WithRowCount<kLeast, kMost - 1>(count, body);
  }
  body(std::integral_constant<int, kMost>());
}

// Calls tile() between the observer's two calls.
template <typename Tile>
HWY_INLINE void Observed(TileObserver* observer, int64_t first, int64_t count,
                         const Tile& tile) {
  if (observer != nullptr) observer->Expect(first, count);
  tile();
  if (observer != nullptr) observer->Finish(first, count);
}

}  // namespace moe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // MOE_KERNELS_TILE_INL_H_

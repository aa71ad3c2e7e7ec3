// A tile of sums in registers, from zero to its scaled store. What is
// multiplied in between is up to the caller.

#if defined(BACKENDS_HIGHWAY_KERNELS_TILE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef BACKENDS_HIGHWAY_KERNELS_TILE_INL_H_
#undef BACKENDS_HIGHWAY_KERNELS_TILE_INL_H_
#else
#define BACKENDS_HIGHWAY_KERNELS_TILE_INL_H_
#endif

#include <cstdint>
#include <type_traits>

#include "backends/highway/kernels/panel.h"
#include "backends/highway/kernels/tiles.h"
#include "moe/simd/instructions-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moe::HWY_NAMESPACE {

inline constexpr int kTileVectors = HWY_REGISTERS / 8;

// The columns of a panel that one tile covers.
HWY_INLINE HWY_LANES_CONSTEXPR int64_t StripWidth() {
  return kTileVectors * LaneCount();
}

// Input rows may be bf16, with no more alignment than that.
HWY_INLINE Words Broadcast(const uint32_t* word) {
  uint32_t value = 0;
  hwy::CopyBytes<sizeof value>(static_cast<const void*>(word), &value);
  return hn::Set(WordTag(), value);
}

// Rows `first` to `first + kRows` of `product`. multiply(for_each_sum) runs the
// steps. weights_at(step, column) gives single vectors, for the high digits.
// The sums are named variables, since SVE vectors cannot form arrays.
template <Arithmetic kArithmetic, int kRows, bool kMayHaveHighDigits,
          typename WeightsAt, typename Multiply>
HWY_INLINE void RunTile(const BlockProduct& product, int64_t first,
                        const WeightsAt& weights_at, const Multiply& multiply) {
  using Sum = hn::Vec<SumTag<kArithmetic>>;
  const FloatTag df;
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

  const auto block_of = [&](int row) MOE_VECTOR_LAMBDA {
    return reinterpret_cast<const InputBlock*>(product.inputs[first + row] +
                                               product.input_block);
  };
  if constexpr (kArithmetic == Arithmetic::kInt8) {
    if constexpr (kMayHaveHighDigits) {
      for (int i = 0; product.has_high_digits && i < InputBlock::kHighSteps;
           ++i) {
        for_each_sum([&](int row, int vector, Sum& sum) MOE_VECTOR_LAMBDA {
          sum = MultiplyAdd<kArithmetic>(
              weights_at(block_of(row)->high_steps[i], vector * LaneCount()),
              Broadcast(&block_of(row)->high_digits[i]), sum);
        });
      }
    }
    for_each_sum([&](int row, int /*vector*/, Sum& sum) MOE_VECTOR_LAMBDA {
      sum = hn::Add(hn::ShiftLeft<InputBlock::kHighShift>(sum),
                    hn::Set(IntTag(), block_of(row)->correction));
    });
  }

  if constexpr (!IsInteger(kArithmetic)) {
    if (product.resume) {
      for_each_sum([&](int row, int vector, Sum& sum) MOE_VECTOR_LAMBDA {
        sum = hn::LoadU(df, product.sums[first + row] + product.column +
                                vector * LaneCount());
      });
    }
  }

  multiply(for_each_sum);

  // Read before any store, which could alias them for all that the compiler
  // knows.
  float* sums[kRows];
  float row_scales[kRows];
  HWY_UNROLL(6)
  for (int row = 0; row < kRows; ++row) {
    sums[row] = product.sums[first + row] + product.column;
    row_scales[row] = IsInteger(kArithmetic) ? block_of(row)->scale : 1;
  }

  const float* column_scales = product.column_scales;
  const auto store = [&](auto accumulate, auto scaled) MOE_VECTOR_LAMBDA {
    for_each_sum([&](int row, int vector, Sum& sum) MOE_VECTOR_LAMBDA {
      float* to = sums[row] + vector * LaneCount();
      Floats value = hn::Zero(df);
      if constexpr (IsInteger(kArithmetic)) {
        value = hn::Mul(hn::ConvertTo(df, sum), hn::Set(df, row_scales[row]));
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

}  // namespace moe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // BACKENDS_HIGHWAY_KERNELS_TILE_INL_H_

#include "moe/kernels/high_digits.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <span>

#include "moe/formats/codebooks.h"
#include "moe/kernels/panel.h"
#include "moe/simd/quantize.h"
#include "moe/simd/top_k.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "moe/kernels/high_digits.cc"
#include "hwy/foreach_target.h"
// Per-target headers follow foreach_target.h.
#include "moe/simd/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moe::HWY_NAMESPACE {
namespace {

constexpr int64_t kMostSteps = kLongestRotation / 4;

// The largest magnitude in each step. The step's index replaces its lowest
// bits, so that there are no ties to settle.
HWY_INLINE void StepMagnitudes(const float* values, int64_t steps,
                               float* magnitudes) {
  const IntTag di;
  const auto* bits = reinterpret_cast<const int32_t*>(values);
  const Ints magnitude = hn::Set(di, 0x7FFFFFFF & -kMostSteps);
  const auto larger_of_pairs = [&](Ints low, Ints high) MOE_VECTOR_LAMBDA {
    return hn::Max(hn::ConcatEven(di, high, low), hn::ConcatOdd(di, high, low));
  };
  for (int64_t step = 0; step < steps; step += LaneCount()) {
    const auto load = [&](int64_t vector) MOE_VECTOR_LAMBDA {
      return hn::And(hn::Load(di, bits + 4 * step + vector * LaneCount()),
                     magnitude);
    };
    const Ints largest = larger_of_pairs(larger_of_pairs(load(0), load(1)),
                                         larger_of_pairs(load(2), load(3)));
    hn::Store(
        hn::BitCast(FloatTag(),
                    hn::Or(largest, hn::Iota(di, static_cast<int32_t>(step)))),
        FloatTag(), magnitudes + step);
  }
}

void QuantizeWithHighDigits(const float* values, int64_t count, uint32_t* words,
                            InputBlock& block) {
  constexpr int kHighSteps = InputBlock::kHighSteps;
  constexpr float kBase = 1 << InputBlock::kHighShift;
  const size_t steps = count / 4;
  HWY_ALIGN float magnitudes[kMostSteps];
  StepMagnitudes(values, count / 4, magnitudes);
  int32_t order[kHighSteps + 1];
  TopK({magnitudes, steps}, order);
  const float rest = steps > kHighSteps ? magnitudes[order[kHighSteps]] : 0;
  block.scale = std::max(magnitudes[order[0]] / kBase, rest) / 127;
  int32_t sum = RoundToInt8({values, 4 * steps}, block.scale,
                            reinterpret_cast<int8_t*>(words));

  const hn::Full128<float> d;
  const hn::Full128<int32_t> di;
  const hn::Rebind<int8_t, decltype(di)> narrow;
  const auto factor = hn::Set(d, Reciprocal(block.scale));
  auto change = hn::Zero(di);
  for (int i = 0; i < kHighSteps; ++i) {
    const auto exact =
        hn::Mul(hn::Load(d, values + int64_t{4} * order[i]), factor);
    const auto high = hn::NearestInt(hn::Mul(exact, hn::Set(d, 1 / kBase)));
    const auto whole = hn::NearestInt(exact);
    auto* low = reinterpret_cast<int8_t*>(words + order[i]);
    change = hn::Add(change,
                     hn::Sub(whole, hn::PromoteTo(di, hn::LoadU(narrow, low))));
    hn::StoreU(hn::DemoteTo(
                   narrow,
                   hn::Sub(whole, hn::ShiftLeft<InputBlock::kHighShift>(high))),
               narrow, low);
    hn::StoreU(hn::DemoteTo(narrow, high), narrow,
               reinterpret_cast<int8_t*>(&block.high_digits[i]));
    block.high_steps[i] = static_cast<uint8_t>(order[i]);
  }
  if (std::isfinite(block.scale)) sum += hn::ReduceSum(di, change);
  block.correction = -kInt8Offset * sum;
}

}  // namespace
}  // namespace moe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace moe {

HWY_EXPORT(QuantizeWithHighDigits);

void QuantizeWithHighDigits(const float* values, int64_t count, uint32_t* codes,
                            uint32_t* notes) {
  HWY_DYNAMIC_DISPATCH(QuantizeWithHighDigits)(
      values, count, codes, *reinterpret_cast<InputBlock*>(notes));
}

}  // namespace moe
#endif  // HWY_ONCE

#include "backends/highway/kernels/inputs.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#include "moe/formats/codebooks.h"
#include "moe/simd/quantize.h"
#include "moe/simd/rows.h"
#include "moe/simd/top_k.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/highway/kernels/inputs.cc"
#include "hwy/foreach_target.h"
// Per-target headers follow foreach_target.h.
#include "moe/simd/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moe::HWY_NAMESPACE {
namespace {

constexpr int64_t kMostSteps = kLongestRotation / 4;

// 512 products of 127 and 32767 just fit in 32 bits.
void QuantizeToInt16(const float* values, int64_t count, uint32_t* words,
                     InputBlock& block) {
  const FloatTag d;
  const hn::Rebind<int16_t, FloatTag> narrow;
  block.scale = LargestMagnitude({values, static_cast<size_t>(count)}) / 32767;
  const Floats factor =
      hn::Set(d, std::isnormal(block.scale) ? 1 / block.scale : 0);
  for (int64_t i = 0; i < count; i += LaneCount()) {
    const Ints codes = hn::NearestInt(hn::Mul(hn::Load(d, values + i), factor));
    hn::StoreU(
        hn::DemoteTo(narrow, hn::Per4LaneBlockShuffle<3, 1, 2, 0>(codes)),
        narrow, reinterpret_cast<int16_t*>(words) + i);
  }
}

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

// The steps with the largest values get a second digit, so that the scale
// suits the rest. That is about as accurate as a scale for every 32 values, and
// costs the kernel 3% more. `values` is readable to a multiple of 64.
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
  const auto factor =
      hn::Set(d, std::isnormal(block.scale) ? 1 / block.scale : 0);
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

HWY_EXPORT(QuantizeToInt16);
HWY_EXPORT(QuantizeWithHighDigits);

InputLayout::InputLayout(const TileKernels& kernels, const Format& weights,
                         int64_t cols)
    : arithmetic_(ArithmeticFor(weights, kernels.Has(Arithmetic::kBF16),
                                kernels.Has(Arithmetic::kInt8))),
      type_(arithmetic_ != Arithmetic::kF32 && kernels.Has(Arithmetic::kBF16)
                ? DType::kBF16
                : DType::kF32),
      values_per_word_(ValuesPerWord(arithmetic_)),
      rotated_(weights.rotated()),
      cols_(cols),
      padded_(RoundUp(cols, weights.geometry().granule)),
      value_words_(padded_ / values_per_word_),
      block_(weights.geometry().block_weights) {}

void InputLayout::PrepareRow(DType type, const void* row,
                             uint32_t* words) const {
  if (!integer()) {
    ConvertRow(type, row, type_, words, cols_);
    std::memset(reinterpret_cast<std::byte*>(words) + cols_ * SizeOf(type_), 0,
                (padded_ - cols_) * SizeOf(type_));
    return;
  }
  for (int64_t first = 0; first < cols_; first += block_) {
    alignas(64) float values[kLongestRotation];
    const int64_t real = std::min(block_, cols_ - first);
    const int64_t count = std::min(block_, padded_ - first);
    ConvertRow(type, static_cast<const std::byte*>(row) + first * SizeOf(type),
               DType::kF32, values, real);
    std::fill(values + real, values + RoundUp(real, kShortestRotation), 0.0F);
    const std::span<float> span(values, count);
    if (rotated_) Rotate(span);

    uint32_t* codes = words + first / values_per_word_;
    auto& block =
        *reinterpret_cast<InputBlock*>(words + BlockWord(first / block_));
    if (arithmetic_ == Arithmetic::kInt16) {
      HWY_DYNAMIC_DISPATCH(QuantizeToInt16)(values, count, codes, block);
    } else if (has_high_digits()) {
      HWY_DYNAMIC_DISPATCH(QuantizeWithHighDigits)(values, count, codes, block);
    } else {
      block.scale = LargestMagnitude(span) / 127;
      block.correction =
          -kInt8Offset *
          RoundToInt8(span, block.scale, reinterpret_cast<int8_t*>(codes));
    }
  }
}

}  // namespace moe
#endif  // HWY_ONCE

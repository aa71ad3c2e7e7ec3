#include "moe/simd/quantize.h"

#include <array>
#include <cmath>
#include <cstdint>
#include <limits>
#include <span>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "moe/simd/quantize.cc"
#include "hwy/foreach_target.h"
// Per-target headers follow foreach_target.h.
#include "moe/simd/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moe::HWY_NAMESPACE {
namespace {

alignas(64) constexpr std::array<float, kLongestRotation> kSigns = [] {
  std::array<float, kLongestRotation> signs{};
  for (size_t i = 0; i < signs.size(); ++i) signs[i] = RotationSign(i);
  return signs;
}();

// One Hadamard stage between lanes that are `distance` apart.
HWY_INLINE Floats Butterfly(Floats v, int32_t distance) {
  const FloatTag d;
  const IntTag di;
  if (distance >= LaneCount()) return v;
  const Ints lane = hn::Iota(di, 0);
  const Ints bit = hn::Set(di, distance);
  const Floats partner =
      hn::TableLookupLanes(v, hn::IndicesFromVec(d, hn::Xor(lane, bit)));
  const Floats sign = hn::IfThenElse(hn::RebindMask(d, hn::TestBit(lane, bit)),
                                     hn::Set(d, -1), hn::Set(d, 1));
  return hn::MulAdd(v, sign, partner);
}

// In place, with stages in rising order whatever the vector width. Multiplies
// by `signs` first unless they are null.
HWY_INLINE void Hadamard(float* values, int64_t count, const float* signs) {
  const FloatTag d;
  const Floats scale = hn::Set(d, 1 / std::sqrt(static_cast<float>(count)));
  const auto within_vector = [&](int64_t i) MOE_VECTOR_LAMBDA {
    Floats v = hn::Mul(hn::LoadU(d, values + i), scale);
    if (signs != nullptr) v = hn::Mul(v, hn::Load(d, signs + i));
    return Butterfly(Butterfly(Butterfly(Butterfly(v, 1), 2), 4), 8);
  };
  const auto from_memory = [&](int64_t i) MOE_VECTOR_LAMBDA {
    return hn::LoadU(d, values + i);
  };
  const auto two_stages = [&](int64_t distance,
                              const auto& load) MOE_VECTOR_LAMBDA {
    for (int64_t start = 0; start < count; start += 4 * distance) {
      for (int64_t i = start; i < start + distance; i += LaneCount()) {
        const Floats v0 = load(i);
        const Floats v1 = load(i + distance);
        const Floats v2 = load(i + 2 * distance);
        const Floats v3 = load(i + 3 * distance);
        hn::StoreU(hn::Add(hn::Add(v0, v1), hn::Add(v2, v3)), d, values + i);
        hn::StoreU(hn::Add(hn::Sub(v0, v1), hn::Sub(v2, v3)), d,
                   values + i + distance);
        hn::StoreU(hn::Sub(hn::Add(v0, v1), hn::Add(v2, v3)), d,
                   values + i + 2 * distance);
        hn::StoreU(hn::Sub(hn::Sub(v0, v1), hn::Sub(v2, v3)), d,
                   values + i + 3 * distance);
      }
    }
  };
  two_stages(LaneCount(), within_vector);
  int64_t distance = 4 * LaneCount();
  for (; 4 * distance <= count; distance *= 4)
    two_stages(distance, from_memory);
  if (distance == count) return;
  for (int64_t i = 0; i < distance; i += LaneCount()) {
    const Floats v0 = from_memory(i);
    const Floats v1 = from_memory(i + distance);
    hn::StoreU(hn::Add(v0, v1), d, values + i);
    hn::StoreU(hn::Sub(v0, v1), d, values + i + distance);
  }
}

void RotatePieces(float* values, int64_t count, bool back) {
  const FloatTag d;
  for (int64_t piece = kLongestRotation; piece >= kShortestRotation;
       piece /= 2) {
    if ((count & piece) == 0) continue;
    Hadamard(values, piece, back ? nullptr : kSigns.data());
    for (int64_t i = 0; back && i < piece; i += LaneCount()) {
      hn::StoreU(hn::Mul(hn::LoadU(d, values + i), hn::Load(d, &kSigns[i])), d,
                 values + i);
    }
    values += piece;
  }
}

// As integers, magnitudes keep their order and NaN is the largest.
float LargestMagnitude(const float* values, int64_t count) {
  const IntTag di;
  Ints largest = hn::Zero(di);
  ForEachVector(count, [&](int64_t i, int64_t lanes) MOE_VECTOR_LAMBDA {
    largest = hn::Max(
        largest,
        hn::BitCast(di, hn::Abs(LoadSome(FloatTag(), values + i, lanes))));
  });
  return hwy::BitCastScalar<float>(hn::ReduceMax(di, largest));
}

int32_t RoundToInt8(const float* values, int64_t count, float step,
                    int8_t* codes) {
  const FloatTag d;
  const IntTag di;
  const hn::Rebind<int8_t, FloatTag> narrow;
  const bool usable =
      step >= std::numeric_limits<float>::min() && std::isfinite(step);
  const Floats factor = hn::Set(d, usable ? 1 / step : 0);
  const Ints limit = hn::Set(di, usable ? 127 : 0);
  Ints sum = hn::Zero(di);
  ForEachVector(count, [&](int64_t i, int64_t lanes) MOE_VECTOR_LAMBDA {
    const Ints nearest =
        hn::NearestInt(hn::Mul(LoadSome(d, values + i, lanes), factor));
    const Ints code = hn::Clamp(nearest, hn::Neg(limit), limit);
    sum = hn::Add(sum, code);
    StoreSome(hn::DemoteTo(narrow, code), narrow, codes + i, lanes);
  });
  return hn::ReduceSum(di, sum);
}

}  // namespace
}  // namespace moe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace moe {

HWY_EXPORT(RotatePieces);
HWY_EXPORT(LargestMagnitude);
HWY_EXPORT(RoundToInt8);

void Rotate(std::span<float> values) {
  HWY_DYNAMIC_DISPATCH(RotatePieces)(values.data(), std::ssize(values), false);
}

void RotateBack(std::span<float> values) {
  HWY_DYNAMIC_DISPATCH(RotatePieces)(values.data(), std::ssize(values), true);
}

float LargestMagnitude(std::span<const float> values) {
  return HWY_DYNAMIC_DISPATCH(LargestMagnitude)(values.data(),
                                                std::ssize(values));
}

int32_t RoundToInt8(std::span<const float> values, float step, int8_t* codes) {
  return HWY_DYNAMIC_DISPATCH(RoundToInt8)(values.data(), std::ssize(values),
                                           step, codes);
}

}  // namespace moe
#endif  // HWY_ONCE

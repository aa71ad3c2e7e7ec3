#include "moe/simd/rows.h"

#include <cstdint>
#include <cstring>
#include <span>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "moe/simd/rows.cc"
#include "hwy/foreach_target.h"
// Per-target headers follow foreach_target.h.
#include "moe/simd/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moe::HWY_NAMESPACE {
namespace {

using HalfTag = hn::Rebind<hwy::float16_t, FloatTag>;
using HalfBitsTag = hn::Rebind<uint16_t, FloatTag>;

void ConvertRow(DType from_type, const void* from, DType to_type, void* to,
                int64_t count) {
  ForEachVector(count, [&](int64_t i, int64_t lanes) MOE_VECTOR_LAMBDA {
    StoreFloats(LoadFloats(from_type, from, i, lanes), to_type, to, i, lanes);
  });
}

void HalfToFloat(const uint16_t* from, float* to, int64_t count) {
  ForEachVector(count, [&](int64_t i, int64_t lanes) MOE_VECTOR_LAMBDA {
    const auto halves =
        hn::BitCast(HalfTag(), LoadSome(HalfBitsTag(), from + i, lanes));
    StoreSome(hn::PromoteTo(FloatTag(), halves), FloatTag(), to + i, lanes);
  });
}

void FloatToHalf(const float* from, uint16_t* to, int64_t count) {
  ForEachVector(count, [&](int64_t i, int64_t lanes) MOE_VECTOR_LAMBDA {
    const auto halves =
        hn::DemoteTo(HalfTag(), LoadSome(FloatTag(), from + i, lanes));
    StoreSome(hn::BitCast(HalfBitsTag(), halves), HalfBitsTag(), to + i, lanes);
  });
}

void AddScaled(float scale, DType x_type, const void* x, float* y,
               int64_t count) {
  const FloatTag d;
  ForEachVector(count, [&](int64_t i, int64_t lanes) MOE_VECTOR_LAMBDA {
    const Floats sum =
        hn::MulAdd(hn::Set(d, scale), LoadFloats(x_type, x, i, lanes),
                   LoadSome(d, y + i, lanes));
    StoreSome(sum, d, y + i, lanes);
  });
}

float Dot(DType a_type, const void* a, const float* b, int64_t count) {
  const FloatTag d;
  Floats sum = hn::Zero(d);
  ForEachVector(count, [&](int64_t i, int64_t lanes) MOE_VECTOR_LAMBDA {
    sum = hn::MulAdd(LoadFloats(a_type, a, i, lanes), LoadSome(d, b + i, lanes),
                     sum);
  });
  return hn::ReduceSum(d, sum);
}

// MurmurHash3's finaliser.
HWY_INLINE Words Scramble(Words x) {
  const WordTag d;
  x = hn::Mul(hn::Xor(x, hn::ShiftRight<16>(x)), hn::Set(d, 0x85EBCA6BU));
  x = hn::Mul(hn::Xor(x, hn::ShiftRight<13>(x)), hn::Set(d, 0xC2B2AE35U));
  return hn::Xor(x, hn::ShiftRight<16>(x));
}

void FillRandom(uint64_t key, float mean, float deviation, float* values,
                int64_t count) {
  constexpr float kMeanOfSum = 2 * 65535.0F;  // Of four uniform 16-bit values.
  constexpr float kDeviationOfSum = 37837.227F;  // 65536 / sqrt(3).
  const FloatTag d;
  const WordTag dw;
  const Words low_half = hn::Set(dw, 0xFFFFU);
  ForEachVector(count, [&](int64_t i, int64_t lanes) MOE_VECTOR_LAMBDA {
    const Words index = Scramble(hn::Iota(dw, static_cast<uint32_t>(key + i)));
    const Words a =
        Scramble(hn::Xor(index, hn::Set(dw, static_cast<uint32_t>(key >> 32))));
    const Words b = Scramble(hn::Add(a, index));
    const Words sum =
        hn::Add(hn::Add(hn::And(a, low_half), hn::ShiftRight<16>(a)),
                hn::Add(hn::And(b, low_half), hn::ShiftRight<16>(b)));
    const Floats centred = hn::Sub(hn::ConvertTo(d, hn::BitCast(IntTag(), sum)),
                                   hn::Set(d, kMeanOfSum));
    // Not fused, since not every CPU would fuse it.
    const Floats scaled =
        hn::Mul(centred, hn::Set(d, deviation / kDeviationOfSum));
    StoreSome(hn::Add(scaled, hn::Set(d, mean)), d, values + i, lanes);
  });
}

}  // namespace
}  // namespace moe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace moe {

HWY_EXPORT(ConvertRow);
HWY_EXPORT(HalfToFloat);
HWY_EXPORT(FloatToHalf);
HWY_EXPORT(AddScaled);
HWY_EXPORT(Dot);
HWY_EXPORT(FillRandom);

void ConvertRow(DType from_type, const void* from, DType to_type, void* to,
                int64_t count) {
  if (from_type == to_type) {
    std::memmove(to, from, count * SizeOf(to_type));
  } else {
    HWY_DYNAMIC_DISPATCH(ConvertRow)(from_type, from, to_type, to, count);
  }
}

void HalfToFloat(const uint16_t* from, float* to, int64_t count) {
  HWY_DYNAMIC_DISPATCH(HalfToFloat)(from, to, count);
}

void FloatToHalf(const float* from, uint16_t* to, int64_t count) {
  HWY_DYNAMIC_DISPATCH(FloatToHalf)(from, to, count);
}

void AddScaled(float scale, DType x_type, const void* x, std::span<float> y) {
  HWY_DYNAMIC_DISPATCH(AddScaled)(scale, x_type, x, y.data(), std::ssize(y));
}

float Dot(DType a_type, const void* a, std::span<const float> b) {
  return HWY_DYNAMIC_DISPATCH(Dot)(a_type, a, b.data(), std::ssize(b));
}

void FillRandom(RandomKey key, float mean, float deviation,
                std::span<float> values) {
  HWY_DYNAMIC_DISPATCH(FillRandom)(key.Bits(0), mean, deviation, values.data(),
                                   std::ssize(values));
}

}  // namespace moe
#endif  // HWY_ONCE

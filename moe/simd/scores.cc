#include "moe/simd/scores.h"

#include <cmath>
#include <cstdint>
#include <span>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "moe/simd/scores.cc"
#include "hwy/foreach_target.h"
// Per-target headers follow foreach_target.h.
#include "hwy/contrib/math/math-inl.h"
#include "moe/math/vector-inl.h"
#include "moe/simd/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moe::HWY_NAMESPACE {
namespace {

// exp(z - largest) in the first `lanes`, and 1 if both are minus infinity.
HWY_INLINE Floats Power(Floats z, Floats largest, int64_t lanes) {
  const FloatTag d;
  const Floats lowest = hn::Set(d, -INFINITY);
  const auto all_lowest = hn::And(hn::Eq(z, lowest), hn::Eq(largest, lowest));
  return hn::IfThenElseZero(
      hn::FirstN(d, lanes),
      Exponential(hn::IfThenZeroElse(all_lowest, hn::Sub(z, largest))));
}

void Softmax(const float* logits, float* scores, int64_t count) {
  const FloatTag d;
  // The chosen experts of a token: reloading a partial store would stall.
  if (count <= LaneCount()) {
    const Floats z = LoadSomeOr(-INFINITY, logits, count);
    const Floats power = Power(z, hn::MaxOfLanes(d, z), count);
    return StoreSome(hn::Div(power, hn::SumOfLanes(d, power)), d, scores,
                     count);
  }
  Floats largest = hn::Set(d, -INFINITY);
  ForEachVector(count, [&](int64_t i, int64_t lanes) MOE_VECTOR_LAMBDA {
    largest = hn::Max(largest, LoadSomeOr(-INFINITY, logits + i, lanes));
  });
  largest = hn::MaxOfLanes(d, largest);
  Floats sum = hn::Zero(d);
  ForEachVector(count, [&](int64_t i, int64_t lanes) MOE_VECTOR_LAMBDA {
    const Floats power = Power(LoadSome(d, logits + i, lanes), largest, lanes);
    sum = hn::Add(sum, power);
    StoreSome(power, d, scores + i, lanes);
  });
  sum = hn::SumOfLanes(d, sum);
  ForEachVector(count, [&](int64_t i, int64_t lanes) MOE_VECTOR_LAMBDA {
    StoreSome(hn::Div(LoadSome(d, scores + i, lanes), sum), d, scores + i,
              lanes);
  });
}

void Sigmoid(const float* logits, float* scores, int64_t count) {
  const FloatTag d;
  // The CPU overlaps two short chains of operations better than one long one.
  ForEachVector(count, [&](int64_t i, int64_t lanes) MOE_VECTOR_LAMBDA {
    StoreSome(Exponential(hn::Neg(LoadSome(d, logits + i, lanes))), d,
              scores + i, lanes);
  });
  ForEachVector(count, [&](int64_t i, int64_t lanes) MOE_VECTOR_LAMBDA {
    StoreSome(FinishLogistic(LoadSome(d, scores + i, lanes)), d, scores + i,
              lanes);
  });
}

void SqrtSoftplus(const float* logits, float* scores, int64_t count) {
  const FloatTag d;
  ForEachVector(count, [&](int64_t i, int64_t lanes) MOE_VECTOR_LAMBDA {
    const Floats z = LoadSome(d, logits + i, lanes);
    const Floats correction = hn::Log1p(d, Exponential(hn::Neg(hn::Abs(z))));
    const Floats softplus =
        hn::Add(IfLess(z, hn::Zero(d), hn::Zero(d), z), correction);
    StoreSome(hn::Sqrt(softplus), d, scores + i, lanes);
  });
}

}  // namespace
}  // namespace moe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace moe {

HWY_EXPORT(Softmax);
HWY_EXPORT(Sigmoid);
HWY_EXPORT(SqrtSoftplus);

void Softmax(std::span<const float> logits, std::span<float> scores) {
  HWY_DYNAMIC_DISPATCH(Softmax)(logits.data(), scores.data(),
                                std::ssize(logits));
}

void Sigmoid(std::span<const float> logits, std::span<float> scores) {
  HWY_DYNAMIC_DISPATCH(Sigmoid)(logits.data(), scores.data(),
                                std::ssize(logits));
}

void SqrtSoftplus(std::span<const float> logits, std::span<float> scores) {
  HWY_DYNAMIC_DISPATCH(SqrtSoftplus)(logits.data(), scores.data(),
                                     std::ssize(logits));
}

}  // namespace moe
#endif  // HWY_ONCE

// The formulas of formulas.inc, on Highway vectors.

#if defined(MOE_MATH_VECTOR_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef MOE_MATH_VECTOR_INL_H_
#undef MOE_MATH_VECTOR_INL_H_
#else
#define MOE_MATH_VECTOR_INL_H_
#endif

#include <numbers>

#include "hwy/highway.h"
#include "moe/math/activation.h"

HWY_BEFORE_NAMESPACE();
namespace moe::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using hn::Add;
using hn::Mul;
using hn::Sub;

template <typename V>
HWY_INLINE V Splat(V /*like*/, float value) {
  return hn::Set(hn::DFromV<V>(), value);
}

template <typename V>
HWY_INLINE V IfLess(V a, V b, V yes, V no) {
  return hn::IfThenElse(hn::Lt(a, b), yes, no);
}

// Within 3 ulp; 0 below -87.7 and infinite above 88.4. Highway's Exp takes half
// as long again, for the ends of the range, and turns NaN into 0.
template <typename V>
HWY_INLINE V Exponential(V x) {
  const hn::DFromV<V> d;
  const hn::RebindToSigned<decltype(d)> di;
#if HWY_ARCH_X86
  // These return their second operand if either is NaN.
  x = hn::Max(Splat(x, -88), hn::Min(Splat(x, 89), x));
#else
  x = IfLess(x, Splat(x, -88), Splat(x, -88),
             IfLess(Splat(x, 89), x, Splat(x, 89), x));
#endif
  // The sum's low bits are n + 127, the exponent field of 2^n, for x = n ln 2 +
  // r.
  const V rounder = Splat(x, 0x1.8p23F + 127);
  const V sum = hn::MulAdd(x, Splat(x, std::numbers::log2e_v<float>), rounder);
  const V n = Sub(sum, rounder);
  const V r = hn::NegMulAdd(n, Splat(x, 1.42860677e-6F),
                            hn::NegMulAdd(n, Splat(x, 0.693145752F), x));
  V power = hn::MulAdd(r, Splat(x, 0.00829028866F), Splat(x, 0.0418981185F));
  power = hn::MulAdd(power, r, Splat(x, 0.166676377F));
  power = hn::MulAdd(power, r, Splat(x, 0.499991481F));
  power = hn::MulAdd(power, r, Splat(x, 0.999999706F));
  power = hn::MulAdd(power, r, Splat(x, 1));
  return Mul(power, hn::BitCast(d, hn::ShiftLeft<23>(hn::BitCast(di, sum))));
}

// From exp(-x).
template <typename V>
HWY_INLINE V FinishLogistic(V power) {
  const V one = Splat(power, 1);
  return hn::Div(one, Add(one, power));
}

template <typename V>
HWY_INLINE V Logistic(V x) {
  return FinishLogistic(Exponential(hn::Neg(x)));
}

#define MOE_FORMULA HWY_INLINE
#include "moe/math/formulas.inc"
#undef MOE_FORMULA

}  // namespace moe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // MOE_MATH_VECTOR_INL_H_

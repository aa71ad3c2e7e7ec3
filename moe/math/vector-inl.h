// The formulas of formulas.inc, on Highway vectors.

#if defined(MOE_MATH_VECTOR_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef MOE_MATH_VECTOR_INL_H_
#undef MOE_MATH_VECTOR_INL_H_
#else
#define MOE_MATH_VECTOR_INL_H_
#endif

#include "hwy/contrib/math/math-inl.h"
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

// Highway's Exp is valid up to 104, where it is infinite, and turns NaN into 0.
template <typename V>
HWY_INLINE V Exponential(V x) {
  const V value = hn::Exp(hn::DFromV<V>(), hn::Min(x, Splat(x, 104)));
  return hn::IfThenElse(hn::IsNaN(x), x, value);
}

template <typename V>
HWY_INLINE V Logistic(V x) {
  const V one = Splat(x, 1);
  return hn::Div(one, Add(one, Exponential(hn::Neg(x))));
}

#define MOE_FORMULA HWY_INLINE
#include "moe/math/formulas.inc"
#undef MOE_FORMULA

}  // namespace moe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // MOE_MATH_VECTOR_INL_H_

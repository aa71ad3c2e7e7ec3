// The formulas of formulas.inc, on plain floats.

#ifndef MOE_MATH_SCALAR_H_
#define MOE_MATH_SCALAR_H_

#include <cmath>

#include "moe/math/activation.h"

namespace moe::scalar {

inline float Add(float a, float b) { return a + b; }
inline float Sub(float a, float b) { return a - b; }
inline float Mul(float a, float b) { return a * b; }
inline float Splat(float /*like*/, float value) { return value; }
inline float IfLess(float a, float b, float yes, float no) {
  return a < b ? yes : no;
}
inline float Logistic(float x) { return 1 / (1 + std::exp(-x)); }

#define MOE_FORMULA inline
#include "moe/math/formulas.inc"
#undef MOE_FORMULA

}  // namespace moe::scalar

#endif  // MOE_MATH_SCALAR_H_

// The formulas of formulas.inc and adamw.inc on plain floats, for the CPU and
// the GPU.

#ifndef MOE_MATH_SCALAR_H_
#define MOE_MATH_SCALAR_H_

#include <cmath>

#include "moe/math/activation.h"
#include "moe/math/adamw.h"
#include "moe/math/host_device.h"

namespace moe::scalar {

MOE_HOST_DEVICE inline float Add(float a, float b) { return a + b; }
MOE_HOST_DEVICE inline float Sub(float a, float b) { return a - b; }
MOE_HOST_DEVICE inline float Mul(float a, float b) { return a * b; }
MOE_HOST_DEVICE inline float Div(float a, float b) { return a / b; }
MOE_HOST_DEVICE inline float Sqrt(float a) { return std::sqrt(a); }
MOE_HOST_DEVICE inline float Abs(float a) { return std::abs(a); }
MOE_HOST_DEVICE inline float Splat(float /*like*/, float value) {
  return value;
}
MOE_HOST_DEVICE inline float IfLess(float a, float b, float yes, float no) {
  return a < b ? yes : no;
}
MOE_HOST_DEVICE inline float Logistic(float x) {
  return 1 / (1 + std::exp(-x));
}

#define MOE_FORMULA MOE_HOST_DEVICE inline
#include "moe/math/adamw.inc"
#include "moe/math/formulas.inc"
#undef MOE_FORMULA

}  // namespace moe::scalar

#endif  // MOE_MATH_SCALAR_H_

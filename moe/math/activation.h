// The description of an expert's nonlinearity. moe/math/formulas.inc computes
// it.

#ifndef MOE_MATH_ACTIVATION_H_
#define MOE_MATH_ACTIVATION_H_

#include <cstdint>
#include <limits>

namespace moe {

// Plain: h = f(z). Gated: h = f(g) * (u + up_offset), for z = [g | u].
struct Activation {
  enum class Function : uint8_t {
    kIdentity,
    kSilu,
    kGeluTanh,
    kRelu,
    kReluSquared
  };

  static constexpr float kNoLimit = std::numeric_limits<float>::infinity();

  Function function = Function::kIdentity;
  float silu_slope = 1;  // f(g) = g * sigmoid(slope * g).
  // Only for a gated matrix.
  float gate_limit = kNoLimit;       // g is at most this,
  float activated_limit = kNoLimit;  // f(g) at most this,
  float up_limit = kNoLimit;         // and u within plus or minus this.
  float up_offset = 0;
};

}  // namespace moe

#endif  // MOE_MATH_ACTIVATION_H_

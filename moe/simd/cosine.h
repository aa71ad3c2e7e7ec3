// The cosine between two rows of one length, and its gradient. A row of zeros
// has a cosine of 0 with any other.

#ifndef MOE_SIMD_COSINE_H_
#define MOE_SIMD_COSINE_H_

#include <cmath>
#include <span>

#include "moe/simd/rows.h"

namespace moe {

// Never 0.
inline float Length(std::span<const float> a) {
  return std::sqrt(Dot(DType::kF32, a.data(), a) + 1e-12F);
}

inline float Cosine(std::span<const float> a, std::span<const float> b) {
  return Dot(DType::kF32, a.data(), b) / (Length(a) * Length(b));
}

// Adds `grad` times the derivative of Cosine(a, b) by `a` to `grad_a`.
inline void CosineBackward(std::span<const float> a, std::span<const float> b,
                           float grad, std::span<float> grad_a) {
  if (grad == 0) return;
  const float length = Length(a);
  AddScaled(grad / (length * Length(b)), DType::kF32, b.data(), grad_a);
  AddScaled(-grad * Cosine(a, b) / (length * length), DType::kF32, a.data(),
            grad_a);
}

}  // namespace moe

#endif  // MOE_SIMD_COSINE_H_

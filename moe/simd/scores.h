// Score functions on one row of logits, with SIMD. `scores` has the length of
// `logits` and may be the same memory. NaN stays NaN.

#ifndef MOE_SIMD_SCORES_H_
#define MOE_SIMD_SCORES_H_

#include <span>

namespace moe {

// In f32, with the maximum subtracted. If every logit is minus infinity, the
// scores are equal.
void Softmax(std::span<const float> logits, std::span<float> scores);

void Sigmoid(std::span<const float> logits, std::span<float> scores);

// sqrt(log(1 + exp(z)))
void SqrtSoftplus(std::span<const float> logits, std::span<float> scores);

}  // namespace moe

#endif  // MOE_SIMD_SCORES_H_

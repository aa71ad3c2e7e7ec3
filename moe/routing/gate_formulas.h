// The arithmetic of a gate on one token, written once for the CPU and the GPU.
// `Math` supplies the functions on rows, in whichever way suits the processor:
//
//   Scores(score, logits, scores)     as ComputeScores
//   SoftmaxAt(experts, scores)        the token's softmax, at those experts

#ifndef MOE_ROUTING_GATE_FORMULAS_H_
#define MOE_ROUTING_GATE_FORMULAS_H_

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <span>

#include "moe/math/host_device.h"
#include "moe/math/scalar.h"
#include "moe/routing/gating.h"

namespace moe::gate_formulas {

// Below this logit, sigmoid(z) and softplus(z) are exp(z) to f32 precision.
inline constexpr float kExponentialTail = -30;

MOE_HOST_DEVICE inline float Cap(float logit, float cap) {
  return cap * std::tanh(logit / cap);
}

MOE_HOST_DEVICE inline float CapSlope(float capped, float cap) {
  const float tanh = capped / cap;
  return 1 - tanh * tanh;
}

// What the input norm multiplies a row by, before its scale.
MOE_HOST_DEVICE inline float NormFactor(float squares, int64_t width,
                                        float epsilon) {
  return 1 / std::sqrt(squares + static_cast<float>(width) * epsilon);
}

MOE_HOST_DEVICE inline float Softplus(float z) {
  return (z < 0 ? 0 : z) + std::log1p(std::exp(-std::abs(z)));
}

// Whether experts are chosen by their logits, which have the order of the
// scores and do not saturate into ties.
inline bool ChoosesByLogits(const Gating& gating, bool biased) {
  return !biased && !gating.groups.limits();
}

// Whether the shares stay the same when all scores are multiplied by a number.
MOE_HOST_DEVICE inline bool IgnoresCommonFactor(const Gating& gating) {
  return gating.normalize && gating.norm_epsilon == 0 && gating.norm_floor == 0;
}

// Whether the shares depend on the logits of experts that were not chosen.
MOE_HOST_DEVICE inline bool NeedsWholeSoftmax(const Gating& gating) {
  return gating.score == Score::kSoftmax && !IgnoresCommonFactor(gating);
}

MOE_HOST_DEVICE inline float Sum(std::span<const float> values) {
  float sum = 0;
  for (const float value : values) sum += value;
  return sum;
}

// The first of equal ones. There is at least one value.
MOE_HOST_DEVICE inline size_t IndexOfLargest(std::span<const float> values) {
  size_t best = 0;
  for (size_t i = 1; i < values.size(); ++i) {
    if (values[best] < values[i]) best = i;
  }
  return best;
}

MOE_HOST_DEVICE inline float Norm(std::span<const float> values, float order) {
  if (order == 1) return Sum(values);
  // Powers of the values themselves could underflow or overflow.
  const float largest = values.empty() ? 0 : values[IndexOfLargest(values)];
  if (largest == 0) return 0;
  float sum = 0;
  for (const float value : values) sum += std::pow(value / largest, order);
  return largest * std::pow(sum, 1 / order);
}

// The derivative of log(score) for the scores that treat each logit alone.
MOE_HOST_DEVICE inline float LogScoreSlope(Score score, float logit) {
  if (score == Score::kSigmoid) return scalar::Logistic(-logit);
  if (logit < kExponentialTail) return 0.5F;
  return scalar::Logistic(logit) / (2 * Softplus(logit));
}

// The scores of the `chosen` logits, perhaps times a common factor. Spoils
// `chosen`, which may be the same memory as `scores`.
template <typename Math>
MOE_HOST_DEVICE void ScoreChosen(const Gating& gating, const Math& math,
                                 std::span<const int32_t> experts,
                                 std::span<float> chosen,
                                 std::span<float> scores) {
  if (NeedsWholeSoftmax(gating)) return math.SoftmaxAt(experts, scores);
  // Ratios of exponentials need only the chosen logits, and cannot underflow.
  bool ratios = IgnoresCommonFactor(gating);
  for (size_t i = 0; gating.score != Score::kSoftmax && i < chosen.size();
       ++i) {
    ratios = ratios && chosen[i] < kExponentialTail;
  }
  if (ratios && gating.score == Score::kSqrtSoftplus) {
    for (float& logit : chosen) logit /= 2;
  }
  math.Scores(ratios ? Score::kSoftmax : gating.score, chosen, scores);
}

// Turns scores into shares. Returns whether the divisor depends on them.
MOE_HOST_DEVICE inline bool Normalize(const Gating& gating,
                                      std::span<float> scores) {
  if (!gating.normalize) return false;
  if (gating.score == Score::kSoftmax && IgnoresCommonFactor(gating) &&
      gating.norm_order == 1) {
    return true;
  }
  const float norm = Norm(scores, gating.norm_order) + gating.norm_epsilon;
  const bool floored = norm < gating.norm_floor;
  const float divisor = floored ? gating.norm_floor : norm;
  for (float& score : scores) score /= divisor;
  return !floored;
}

// Adds to the gradient of the chosen logits, and spoils `grad_shares`. With
// NeedsWholeSoftmax, the caller must then add the token's softmax times the
// result to the gradient of all its logits.
//
// Works on the gradient of log(score), which needs no division by a score.
MOE_HOST_DEVICE inline float SharesBackward(
    const Gating& gating, const float* logits, std::span<const int32_t> experts,
    std::span<const float> shares, bool divided, std::span<float> grad_shares,
    float* grad_logits) {
  const std::span<float> grad_log = grad_shares;
  for (size_t i = 0; i < shares.size(); ++i) grad_log[i] *= shares[i];
  if (const float norm = divided ? Norm(shares, gating.norm_order) : 0;
      norm != 0) {
    const float total = Sum(grad_log);
    for (size_t i = 0; i < shares.size(); ++i) {
      grad_log[i] -=
          total * (gating.norm_order == 1
                       ? shares[i]
                       : norm * std::pow(shares[i] / norm, gating.norm_order));
    }
    // These sum to 0. For a share near 1 the difference above is all rounding
    // error, which a token with huge activations would magnify.
    if (IgnoresCommonFactor(gating)) {
      float& largest = grad_log[IndexOfLargest(shares)];
      largest = 0;
      largest = -Sum(grad_log);
    }
  }
  const bool softmax = gating.score == Score::kSoftmax;
  for (size_t i = 0; i < experts.size(); ++i) {
    grad_logits[experts[i]] +=
        grad_log[i] *
        (softmax ? 1 : LogScoreSlope(gating.score, logits[experts[i]]));
  }
  return -Sum(grad_log);
}

}  // namespace moe::gate_formulas

#endif  // MOE_ROUTING_GATE_FORMULAS_H_

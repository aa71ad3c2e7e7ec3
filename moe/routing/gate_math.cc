#include "moe/routing/gate_math.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <span>

#include "moe/math/scalar.h"
#include "moe/simd/rows.h"
#include "moe/simd/scores.h"
#include "moe/simd/top_k.h"

namespace moe {
namespace {

// Below this logit, sigmoid(z) and softplus(z) are exp(z) to f32 precision.
constexpr float kExponentialTail = -30;

// Whether the shares stay the same when all scores are multiplied by a number.
bool IgnoresCommonFactor(const Gating& gating) {
  return gating.normalize && gating.norm_epsilon == 0 && gating.norm_floor == 0;
}

float Norm(std::span<const float> values, float order) {
  if (order == 1) return std::reduce(values.begin(), values.end());
  // Powers of the values themselves could underflow or overflow.
  const float largest = values.empty() ? 0 : std::ranges::max(values);
  if (largest == 0) return 0;
  float sum = 0;
  for (const float value : values) sum += std::pow(value / largest, order);
  return largest * std::pow(sum, 1 / order);
}

// The derivative of log(score) for the scores that treat each logit alone.
float LogScoreSlope(Score score, float logit) {
  if (score == Score::kSigmoid) return scalar::Logistic(-logit);
  if (logit < kExponentialTail) return 0.5F;
  const float softplus =
      std::max(logit, 0.0F) + std::log1p(std::exp(-std::abs(logit)));
  return scalar::Logistic(logit) / (2 * softplus);
}

void Gather(const float* from, std::span<const int32_t> experts, float* to) {
  for (const int32_t expert : experts) *to++ = from[expert];
}

// The scores of the `chosen` logits, perhaps times a common factor.
void ScoreChosen(const Gating& gating, std::span<const float> logits,
                 std::span<const int32_t> experts, std::span<float> chosen,
                 std::span<float> scores, std::span<float> scratch) {
  const bool softmax = gating.score == Score::kSoftmax;
  // Ratios of exponentials need only the chosen logits, and cannot underflow.
  if (IgnoresCommonFactor(gating) &&
      (softmax || std::ranges::all_of(
                      chosen, [](float z) { return z < kExponentialTail; }))) {
    if (gating.score == Score::kSqrtSoftplus) {
      for (float& logit : chosen) logit /= 2;
    }
    Softmax(chosen, scores);
  } else if (softmax) {
    Softmax(logits, scratch);
    Gather(scratch.data(), experts, scores.data());
  } else {
    ComputeScores(gating.score, chosen, scores);
  }
}

// Returns whether the divisor depends on the scores.
bool Normalize(const Gating& gating, std::span<float> scores) {
  if (!gating.normalize) return false;
  if (gating.score == Score::kSoftmax && IgnoresCommonFactor(gating) &&
      gating.norm_order == 1)
    return true;
  const float norm = Norm(scores, gating.norm_order) + gating.norm_epsilon;
  const bool floored = norm < gating.norm_floor;
  const float divisor = floored ? gating.norm_floor : norm;
  for (float& score : scores) score /= divisor;
  return !floored;
}

}  // namespace

void ComputeScores(Score score, std::span<const float> logits,
                   std::span<float> scores) {
  switch (score) {
    case Score::kSoftmax:
      Softmax(logits, scores);
      break;
    case Score::kSigmoid:
      Sigmoid(logits, scores);
      break;
    case Score::kSqrtSoftplus:
      SqrtSoftplus(logits, scores);
      break;
  }
}

void ChooseExperts(const Gating& gating, ConstTensor logits,
                   std::span<const float> bias, int64_t top_k, int32_t* experts,
                   std::span<float> scratch) {
  // Logits have the order of the scores, and do not saturate into ties.
  if (bias.empty() && !gating.groups.limits())
    return TopKOfRows(logits, top_k, experts);
  const size_t count = logits.cols;
  const Tensor scores(scratch.data(), logits.rows, logits.cols);
  for (int64_t t = 0; t < logits.rows; ++t) {
    ComputeScores(gating.score, {logits.Row(t), count}, {scores.Row(t), count});
    if (!bias.empty())
      AddScaled(1, DType::kF32, bias.data(), {scores.Row(t), count});
  }
  MaskGroupsOfRows(scores, gating.groups.count, gating.groups.kept,
                   gating.groups.top);
  TopKOfRows(scores, top_k, experts);
}

bool ComputeShares(const Gating& gating, std::span<const float> logits,
                   std::span<const int32_t> experts, std::span<float> shares,
                   std::span<float> scratch) {
  Gather(logits.data(), experts, shares.data());
  ScoreChosen(gating, logits, experts, shares, shares, scratch);
  return Normalize(gating, shares);
}

// Stage by stage, since a vector load waits long for fresh scalar stores.
void ComputeSharesOfRows(const Gating& gating, ConstTensor logits,
                         const Routing& choices, std::span<float> shares,
                         std::span<float> chosen, std::span<float> scratch) {
  const size_t count = logits.cols;
  const auto row = [&](std::span<float> all, int64_t t) {
    return all.subspan(choices.offsets[t], choices.ExpertsOf(t).size());
  };
  for (int64_t t = 0; t < logits.rows; ++t)
    Gather(logits.Row(t), choices.ExpertsOf(t), row(chosen, t).data());
  for (int64_t t = 0; t < logits.rows; ++t) {
    ScoreChosen(gating, {logits.Row(t), count}, choices.ExpertsOf(t),
                row(chosen, t), row(shares, t), scratch.first(count));
  }
  for (int64_t t = 0; t < logits.rows; ++t) Normalize(gating, row(shares, t));
}

// Works on the gradient of log(score), which needs no division by a score.
void SharesBackward(const Gating& gating, std::span<const float> logits,
                    std::span<const int32_t> experts,
                    std::span<const float> shares, bool divided,
                    std::span<float> grad_shares, std::span<float> grad_logits,
                    std::span<float> scratch) {
  const std::span<float> grad_log = grad_shares;
  for (size_t i = 0; i < shares.size(); ++i) grad_log[i] *= shares[i];
  if (const float norm = divided ? Norm(shares, gating.norm_order) : 0;
      norm != 0) {
    const float total = std::reduce(grad_log.begin(), grad_log.end());
    for (size_t i = 0; i < shares.size(); ++i) {
      grad_log[i] -=
          total * (gating.norm_order == 1
                       ? shares[i]
                       : norm * std::pow(shares[i] / norm, gating.norm_order));
    }
    // These sum to 0. For a share near 1 the difference above is all rounding
    // error, which a token with huge activations would magnify.
    if (IgnoresCommonFactor(gating)) {
      float& largest =
          grad_log[std::ranges::max_element(shares) - shares.begin()];
      largest = 0;
      largest = -std::reduce(grad_log.begin(), grad_log.end());
    }
  }
  const bool softmax = gating.score == Score::kSoftmax;
  for (size_t i = 0; i < experts.size(); ++i) {
    grad_logits[experts[i]] +=
        grad_log[i] *
        (softmax ? 1 : LogScoreSlope(gating.score, logits[experts[i]]));
  }
  if (softmax && !IgnoresCommonFactor(gating)) {
    Softmax(logits, scratch);
    AddScaled(-std::reduce(grad_log.begin(), grad_log.end()), DType::kF32,
              scratch.data(), grad_logits);
  }
}

}  // namespace moe

#include "moe/routing/gate_math.h"

#include <cstdint>
#include <span>

#include "moe/routing/gate_formulas.h"
#include "moe/simd/rows.h"
#include "moe/simd/scores.h"
#include "moe/simd/top_k.h"

namespace moe {
namespace {

void Gather(const float* from, std::span<const int32_t> experts, float* to) {
  for (const int32_t expert : experts) *to++ = from[expert];
}

// The row functions of gate_formulas.h, with SIMD.
struct RowMath {
  static void Scores(Score score, std::span<const float> logits,
                     std::span<float> scores) {
    ComputeScores(score, logits, scores);
  }
  void SoftmaxAt(std::span<const int32_t> experts,
                 std::span<float> scores) const {
    Softmax(logits, scratch);
    Gather(scratch.data(), experts, scores.data());
  }

  std::span<const float> logits;
  std::span<float> scratch;
};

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
  if (gate_formulas::ChoosesByLogits(gating, !bias.empty()))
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
  gate_formulas::ScoreChosen(gating, RowMath{logits, scratch}, experts, shares,
                             shares);
  return gate_formulas::Normalize(gating, shares);
}

// Stage by stage, since a vector load waits long for fresh scalar stores.
void ComputeSharesOfRows(const Gating& gating, ConstTensor logits,
                         const Routing& choices, std::span<float> shares,
                         std::span<float> chosen, std::span<float> scratch) {
  const size_t count = logits.cols;
  for (int64_t t = 0; t < logits.rows; ++t)
    Gather(logits.Row(t), choices.ExpertsOf(t),
           choices.RowOf(chosen, t).data());
  for (int64_t t = 0; t < logits.rows; ++t) {
    gate_formulas::ScoreChosen(
        gating, RowMath{{logits.Row(t), count}, scratch.first(count)},
        choices.ExpertsOf(t), choices.RowOf(chosen, t),
        choices.RowOf(shares, t));
  }
  for (int64_t t = 0; t < logits.rows; ++t)
    gate_formulas::Normalize(gating, choices.RowOf(shares, t));
}

void SharesBackward(const Gating& gating, std::span<const float> logits,
                    std::span<const int32_t> experts,
                    std::span<const float> shares, bool divided,
                    std::span<float> grad_shares, std::span<float> grad_logits,
                    std::span<float> scratch) {
  const float factor =
      gate_formulas::SharesBackward(gating, logits.data(), experts, shares,
                                    divided, grad_shares, grad_logits.data());
  if (gate_formulas::NeedsWholeSoftmax(gating)) {
    Softmax(logits, scratch);
    AddScaled(factor, DType::kF32, scratch.data(), grad_logits);
  }
}

}  // namespace moe

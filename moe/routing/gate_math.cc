#include "moe/routing/gate_math.h"

#include <algorithm>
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

// Fills `experts`, [tokens, top_k], best first. `scratch` has the size of all
// the logits.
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

// ComputeShares for the tokens of `choices`, whose offsets need not start at 0.
// `shares` and `chosen`, which is scratch, are indexed like the experts.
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

bool ComputeShares(const Gating& gating, std::span<const float> logits,
                   std::span<const int32_t> experts, std::span<float> shares,
                   std::span<float> scratch) {
  Gather(logits.data(), experts, shares.data());
  gate_formulas::ScoreChosen(gating, RowMath{logits, scratch}, experts, shares,
                             shares);
  return gate_formulas::Normalize(gating, shares);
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

std::span<const int64_t> EvenOffsets(int64_t tokens, int64_t width,
                                     Arena& arena) {
  const std::span<int64_t> offsets = arena.Allocate<int64_t>(tokens + 1);
  for (int64_t t = 0; t <= tokens; ++t) offsets[t] = t * width;
  return offsets;
}

void ChooseAndWeigh(Context& context, const TopKRule& rule,
                    std::span<const int64_t> offsets,
                    std::span<int32_t> experts, std::span<float> weights) {
  // Routing a token takes about as long as touching this many elements an
  // expert.
  constexpr int64_t kCostPerExpert = 4;
  constexpr int64_t kTokensAtOnce = 16;  // Their logits stay in L1.
  const ConstTensor all = rule.logits;
  const Arena::Scope scope(context.scratch());
  const PerWorker<float> scratch(context, kTokensAtOnce * all.cols);
  const auto chosen = context.scratch().Allocate<float>(offsets.back());
  context.ForRanges(
      all.rows, kCostPerExpert * all.cols,
      [&](int64_t begin, int64_t end, int worker) {
        for (int64_t first = begin; first < end; first += kTokensAtOnce) {
          const int64_t count = std::min(kTokensAtOnce, end - first);
          const ConstTensor logits(all.At(first), DType::kF32, count, all.cols,
                                   all.stride);
          const int64_t start = offsets[first];
          const int64_t assignments = offsets[first + count] - start;
          if (!rule.replays) {
            ChooseExperts(rule.gating, logits, rule.selection_bias, rule.top_k,
                          &experts[start], scratch[worker]);
          }
          ComputeSharesOfRows(rule.gating, logits,
                              {offsets.subspan(first, count + 1), experts},
                              weights, chosen, scratch[worker]);
          ScaleShares(rule, experts.subspan(start, assignments),
                      weights.subspan(start, assignments));
        }
      });
}

void ScaleShares(const TopKRule& rule, std::span<const int32_t> experts,
                 std::span<float> shares) {
  if (!rule.expert_scale.empty() || rule.gating.scale != 1) {
    for (size_t i = 0; i < experts.size(); ++i)
      shares[i] *= rule.ScaleOf(experts[i]);
  }
  if (rule.weight_type == DType::kBF16) {
    for (float& share : shares) {
      share = hwy::F32FromBF16(hwy::BF16FromF32(share));
    }
  }
}

void ScaleSharesBackward(const TopKRule& rule, const Routing& choices,
                         int64_t token, std::span<const float> shares,
                         std::span<const float> grad_weights,
                         std::span<float> grad_shares, Tensor grad_scales) {
  for (const int64_t i : choices.AssignmentsOf(token)) {
    const int32_t expert = choices.experts[i];
    grad_shares[i] = grad_weights[i] * rule.ScaleOf(expert);
    if (grad_scales.present()) {
      grad_scales.Row(token)[expert] =
          grad_weights[i] * rule.gating.scale * shares[i];
    }
  }
}

void WeightsBackward(Context& context, const TopKRule& rule,
                     const Routing& choices,
                     std::span<const float> grad_weights, Tensor grad_logits,
                     Tensor grad_scales) {
  constexpr int64_t kCostPerExpert = 16;
  const size_t experts = rule.logits.cols;
  const Arena::Scope scope(context.scratch());
  const PerWorker<float> scratch(context, rule.logits.cols);
  const auto shares = context.scratch().Allocate<float>(choices.assignments());
  const auto grad_shares =
      context.scratch().Allocate<float>(std::ssize(shares));
  context.ForRanges(
      rule.logits.rows, kCostPerExpert * rule.logits.cols,
      [&](int64_t begin, int64_t end, int worker) {
        for (int64_t token = begin; token < end; ++token) {
          const std::span<const float> z(rule.logits.Row(token), experts);
          const std::span<const int32_t> chosen = choices.ExpertsOf(token);
          const std::span<float> row = choices.RowOf(shares, token);
          const bool divided =
              ComputeShares(rule.gating, z, chosen, row, scratch[worker]);
          ScaleSharesBackward(rule, choices, token, shares, grad_weights,
                              grad_shares, grad_scales);
          SharesBackward(rule.gating, z, chosen, row, divided,
                         choices.RowOf(grad_shares, token),
                         {grad_logits.Row(token), experts}, scratch[worker]);
        }
      });
}

}  // namespace moe

// What a Gating means for a token: its choice of experts, their weights, and
// the gradient of those weights. `scratch` has the length of `logits`.

#ifndef MOE_ROUTING_GATE_MATH_H_
#define MOE_ROUTING_GATE_MATH_H_

#include <cstdint>
#include <span>

#include "moe/base/context.h"
#include "moe/base/tensor.h"
#include "moe/routing/gating.h"
#include "moe/routing/routing.h"

namespace moe {

// `scores` may be the same memory as `logits`.
void ComputeScores(Score score, std::span<const float> logits,
                   std::span<float> scores);

// The normalised scores of `experts`, not yet scaled. Returns whether their
// divisor depends on them.
bool ComputeShares(const Gating& gating, std::span<const float> logits,
                   std::span<const int32_t> experts, std::span<float> shares,
                   std::span<float> scratch);

// Adds to `grad_logits`. `shares` and `divided` come from ComputeShares.
// `grad_shares` is overwritten.
void SharesBackward(const Gating& gating, std::span<const float> logits,
                    std::span<const int32_t> experts,
                    std::span<const float> shares, bool divided,
                    std::span<float> grad_shares, std::span<float> grad_logits,
                    std::span<float> scratch);

// A Gating with all that it needs to route one batch.
struct TopKRule {
  float ScaleOf(int32_t expert) const {
    return expert_scale.empty() ? gating.scale
                                : gating.scale * expert_scale[expert];
  }

  Gating gating;
  int64_t top_k;
  ConstTensor logits;                     // [T, E], f32.
  std::span<const float> selection_bias;  // [E], or empty.
  std::span<const float> expert_scale;    // [E], or empty.
  bool replays;       // The experts are given, and only weighed.
  DType weight_type;  // The weights are rounded to this.
};

// The rest is for whole batches in main memory, on the context's threads.

// The offsets of a routing in which every token has `width` experts.
std::span<const int64_t> EvenOffsets(int64_t tokens, int64_t width,
                                     Arena& arena);

// Chooses and weighs in one pass over the tokens. Only a replay's `offsets` may
// be uneven.
void ChooseAndWeigh(Context& context, const TopKRule& rule,
                    std::span<const int64_t> offsets,
                    std::span<int32_t> experts, std::span<float> weights);

// Turns shares into weights.
void ScaleShares(const TopKRule& rule, std::span<const int32_t> experts,
                 std::span<float> shares);

// Adds to `grad_logits`. If `grad_scales`, [T, E] zeros, is present, stores
// each token's part of the gradient of `expert_scale` there.
void WeightsBackward(Context& context, const TopKRule& rule,
                     const Routing& choices,
                     std::span<const float> grad_weights, Tensor grad_logits,
                     Tensor grad_scales);

// The part of that which undoes ScaleShares, for one token. `shares` are read
// only if `grad_scales` is present.
void ScaleSharesBackward(const TopKRule& rule, const Routing& choices,
                         int64_t token, std::span<const float> shares,
                         std::span<const float> grad_weights,
                         std::span<float> grad_shares, Tensor grad_scales);

}  // namespace moe

#endif  // MOE_ROUTING_GATE_MATH_H_

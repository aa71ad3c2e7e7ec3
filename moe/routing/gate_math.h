// What a Gating means for a token: its choice of experts, their weights, and
// the gradient of those weights. `scratch` has the length of `logits`.

#ifndef MOE_ROUTING_GATE_MATH_H_
#define MOE_ROUTING_GATE_MATH_H_

#include <cstdint>
#include <span>

#include "moe/base/tensor.h"
#include "moe/routing/gating.h"
#include "moe/routing/routing.h"

namespace moe {

// `scores` may be the same memory as `logits`.
void ComputeScores(Score score, std::span<const float> logits,
                   std::span<float> scores);

// Fills `experts`, [tokens, top_k], best first. `bias` is empty if there is
// none. Here `scratch` has the size of all the logits.
void ChooseExperts(const Gating& gating, ConstTensor logits,
                   std::span<const float> bias, int64_t top_k, int32_t* experts,
                   std::span<float> scratch);

// The normalised scores of `experts`, not yet scaled. Returns whether their
// divisor depends on them.
bool ComputeShares(const Gating& gating, std::span<const float> logits,
                   std::span<const int32_t> experts, std::span<float> shares,
                   std::span<float> scratch);

// The same for the tokens of `choices`, whose offsets need not start at 0, and
// faster. `shares` and `chosen`, which is scratch, are indexed like the
// experts.
void ComputeSharesOfRows(const Gating& gating, ConstTensor logits,
                         const Routing& choices, std::span<float> shares,
                         std::span<float> chosen, std::span<float> scratch);

// Adds to `grad_logits`. `shares` and `divided` come from ComputeShares.
// `grad_shares` is overwritten.
void SharesBackward(const Gating& gating, std::span<const float> logits,
                    std::span<const int32_t> experts,
                    std::span<const float> shares, bool divided,
                    std::span<float> grad_shares, std::span<float> grad_logits,
                    std::span<float> scratch);

}  // namespace moe

#endif  // MOE_ROUTING_GATE_MATH_H_

// Losses on a router's logits, as Megatron-LM defines them. With p the scores
// divided by their sum over all experts, and c the number of tokens whose plain
// top-K includes an expert (whatever the bias, the groups and the capacity):
//
//   batch balance     E / (K T^2) * sum_e c_e * sum_t p_te: 1 if even
//   sequence balance  the same, averaged over the sequences with tokens
//   z                 the mean over tokens of (log sum_e exp logit_te)^2
//   router            the router's own, if it has one: MoELayer::RouterLoss
//
// They have the same bits for any number of threads.

#ifndef MOE_TRAINING_AUXILIARY_LOSSES_H_
#define MOE_TRAINING_AUXILIARY_LOSSES_H_

#include <cstdint>
#include <span>

#include "absl/status/statusor.h"
#include "moe/base/context.h"
#include "moe/base/tensor.h"
#include "moe/layer/cache.h"
#include "moe/layer/layer.h"
#include "moe/routing/gating.h"

namespace moe {

// A loss whose weight is 0 is not computed.
struct AuxiliaryWeights {
  // Of the first three, which make up `grad_logits`.
  bool any() const {
    return batch_balance != 0 || sequence_balance != 0 || z != 0;
  }
  // Each must be finite and at least 0.
  absl::Status Check() const;

  double batch_balance = 0;
  double sequence_balance = 0;
  double z = 0;
  double router = 1;
};

// Each includes its weight.
struct AuxiliaryLosses {
  double total() const { return batch_balance + sequence_balance + z + router; }

  double batch_balance = 0;
  double sequence_balance = 0;
  double z = 0;
  double router = 0;
};

// What the losses read of a batch, which has no padding.
struct RouterLogits {
  // Of the pass of `layer` that filled `cache`. Valid as long as its views.
  static RouterLogits Of(const MoELayer& layer, const Cache& cache);

  ConstTensor logits;  // [T, E], f32.
  // Where each sequence starts, then T. Empty means one sequence.
  std::span<const int64_t> sequence_offsets;
  Score score = Score::kSoftmax;
  int64_t top_k = 1;
  // If set, the batch is the union of theirs, and all compute the losses
  // together. Each gets its own tokens' part of them.
  Ranks* ranks = nullptr;
  // If set, the pass whose router's own loss is to be reported.
  const MoELayer* layer = nullptr;
  const Cache* cache = nullptr;
};

// All 0 if there are no tokens. Also writes the gradient of the first three to
// `grad_logits` (f32, [T, E]) if it is present. Give that and `weights.router`
// to MoELayer::Backward, which differentiates the router's own loss itself.
absl::StatusOr<AuxiliaryLosses> ComputeAuxiliaryLosses(
    Context& context, const RouterLogits& batch,
    const AuxiliaryWeights& weights, Tensor grad_logits = {});

}  // namespace moe

#endif  // MOE_TRAINING_AUXILIARY_LOSSES_H_

// The record of one forward pass: its routing, for inspection, and what its
// backward pass needs. Reusing a cache reuses its memory. Its views last until
// it is next filled.

#ifndef MOE_LAYER_CACHE_H_
#define MOE_LAYER_CACHE_H_

#include <cstdint>

#include "moe/base/tensor.h"
#include "moe/layer/branch.h"
#include "moe/layer/padding.h"
#include "moe/plugin/saved_tensors.h"
#include "moe/routing/batch.h"
#include "moe/routing/routing.h"

namespace moe {

class Cache {
 public:
  enum class Keep : uint8_t {
    kRouting,
    // Also a copy of the input and the pre-activations, for backward.
    kActivations,
  };

  explicit Cache(Keep keep = Keep::kActivations) : keep_(keep) {}

  // Of all T tokens. Padding has no experts.
  const Routing& routing() const { return routing_; }
  // The same before any were dropped for lack of capacity. Replay this one.
  const Routing& choices() const { return choices_; }
  int64_t dropped() const {
    return choices_.assignments() - routing_.assignments();
  }

  // The batch as the router saw it, with the padding taken out. Its `x` is
  // there only with Keep::kActivations.
  const Batch& real_batch() const { return real_batch_; }
  // The router's f32 logits for that batch, [real tokens, E].
  ConstTensor logits() const { return routed_.gate.logits; }

  // The most memory that a pass has needed here.
  int64_t bytes() const { return saved_.arena().peak_bytes(); }

 private:
  friend class MoELayer;

  // Which backward pass the contents allow.
  enum class Pass : uint8_t { kNone, kExperts, kLayer };

  void Clear() {
    pass_ = Pass::kNone;
    routing_ = {};
    choices_ = {};
    real_batch_ = {};
    routed_ = {};
    saved_.Clear();
  }

  Keep keep_;
  Pass pass_ = Pass::kNone;
  uint64_t layer_id_ = 0;
  int64_t weights_version_ = 0;
  SavedTensors saved_;
  Routing routing_;
  Routing choices_;
  Batch real_batch_;
  Padding padding_;
  BranchRecord routed_;
  BranchRecord shared_;
};

}  // namespace moe

#endif  // MOE_LAYER_CACHE_H_

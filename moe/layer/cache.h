// The record of one forward pass: its routing, for inspection, and what its
// backward pass needs. Reusing a cache reuses its memory. Its views last until
// it is next filled.
//
// After a pass on a device, the first call of routing(), choices() or logits()
// waits for the device and copies from it. So does every call after a pass that
// was captured in a graph. For one thread at a time.

#ifndef MOE_LAYER_CACHE_H_
#define MOE_LAYER_CACHE_H_

#include <cstdint>
#include <span>

#include "moe/base/tensor.h"
#include "moe/layer/padding.h"
#include "moe/layer/records.h"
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
  const Routing& routing() const;
  // The same before any were dropped for lack of capacity. Replay this one.
  const Routing& choices() const;
  int64_t dropped() const {
    return routed_.router.choices.assignments() -
           routed_.router.routing.assignments();
  }

  // The batch as the router saw it, with the padding taken out. Its `x` is
  // there only with Keep::kActivations, on the side that the layer runs on.
  const Batch& real_batch() const { return real_batch_; }
  // The router's f32 logits for that batch, [real tokens, E].
  ConstTensor logits() const;
  int64_t real_tokens() const { return padding_.real_tokens(); }

  // The sums of a router that is an Observer, in units of its
  // kObservationUnit. Empty outside training, and for a recomputation.
  std::span<const int64_t> observed() const { return routed_.router.observed; }

  // Of the real tokens, on the side that the layer runs on, with no waiting.
  // A ragged routing has no slots.
  const SlotRouting& device_routing() const { return routed_.router.slots; }
  ConstTensor device_logits() const { return routed_.router.projected; }

  // The most memory that a pass has needed here.
  int64_t bytes() const { return saved_.arena().peak_bytes(); }

 private:
  friend class MoELayer;

  // Which backward pass the contents allow.
  enum class Pass : uint8_t { kNone, kRouter, kExperts, kLayer };

  // Empties it, for a pass on `device` that may be `captured` in a graph.
  void Clear(Device* device, bool captured);
  RecordMemory memory() { return {saved_.host_arena(), saved_.arena()}; }
  // `values` in main memory, which may take a copy in `arena`.
  template <typename T>
  std::span<const T> Fetch(std::span<const T> values, Arena& arena) const;
  void FetchRouting() const;

  Keep keep_;
  Pass pass_ = Pass::kNone;
  bool captured_ = false;
  uint64_t layer_id_ = 0;
  int64_t weights_version_ = 0;
  int64_t experts_ = 0;
  SavedTensors saved_;
  // If the routing has slots, these are filled when they are asked for.
  mutable Arena fetched_routing_;
  mutable Arena fetched_logits_;
  mutable Routing routing_;
  mutable Routing choices_;
  mutable ConstTensor logits_;
  Batch real_batch_;
  Padding padding_;
  BranchRecord routed_;
  BranchRecord shared_;
};

}  // namespace moe

#endif  // MOE_LAYER_CACHE_H_

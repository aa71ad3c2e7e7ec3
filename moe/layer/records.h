// What a Cache keeps of a forward pass. Not for users of a layer.

#ifndef MOE_LAYER_RECORDS_H_
#define MOE_LAYER_RECORDS_H_

#include <cstdint>
#include <span>

#include "moe/base/arena.h"
#include "moe/base/tensor.h"
#include "moe/routing/plan.h"
#include "moe/routing/routing.h"

namespace moe {

// Where the record of a pass is kept. On the host the two are one arena.
struct RecordMemory {
  Arena& host;
  Arena& work;  // On the side that the layer runs on.
};

// A routing is either slots or ragged.
struct RouterRecord {
  bool has_slots() const { return slots.slots > 0; }

  // On the side that the layer runs on.
  ConstTensor projected;  // The logits, unless a Scorer computed them.
  std::span<const ConstTensor> products;  // Of each projection.
  SlotRouting slots;
  bool logits_were_given = false;

  // In main memory, and only for a ragged routing.
  ConstTensor logits;
  // These are as in a RouterInput, and only there if the router reads them.
  ConstTensor scores;
  ConstTensor x;
  std::span<const ConstTensor> projections;
  ConstTensor state;
  ConstTensor next_state;
  std::span<const int64_t> observed;  // As Cache::observed.
  Routing choices;
  Routing routing;  // The choices that were not dropped.
  // With a capacity, where each of the routing's assignments is in `choices`.
  std::span<const int64_t> origins;
};

struct BranchRecord {
  RouterRecord router;
  Plan plan;
};

}  // namespace moe

#endif  // MOE_LAYER_RECORDS_H_

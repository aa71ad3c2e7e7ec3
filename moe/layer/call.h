// What the files that implement MoELayer's passes share.

#ifndef MOE_LAYER_CALL_H_
#define MOE_LAYER_CALL_H_

#include <algorithm>
#include <span>

#include "moe/layer/layer.h"
#include "moe/layer/padding.h"
#include "moe/layer/records.h"

namespace moe {

// The state of one forward call.
struct MoELayer::Call {
  RecordMemory keep;    // The cache's memory, or else scratch.
  SavedTensors* saved;  // Null unless a backward pass may follow.
  Padding padding;
  Batch batch;  // Of the real tokens.
  BranchRecord routed;
  BranchRecord shared;
};

// Gives the caller its router's state, once a pass has succeeded.
inline void StoreState(const RouterRecord& record, std::span<float> to) {
  if (!to.empty()) std::copy_n(record.next_state.Row(0), to.size(), to.begin());
}

}  // namespace moe

#endif  // MOE_LAYER_CALL_H_

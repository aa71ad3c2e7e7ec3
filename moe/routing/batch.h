// The input of a layer. All views are borrowed for the length of the call.

#ifndef MOE_ROUTING_BATCH_H_
#define MOE_ROUTING_BATCH_H_

#include <algorithm>
#include <cstdint>
#include <span>

#include "moe/base/status.h"
#include "moe/base/tensor.h"
#include "moe/routing/routing.h"

namespace moe {

enum class Mode : uint8_t { kInference, kTraining };

struct Batch {
  ConstTensor x;  // [T, H], f32 or bf16.

  // The rest is optional.

  // [T]: 0 marks padding, which is never read, routed or counted. Its output
  // and its gradient are zero.
  std::span<const uint8_t> mask;
  // [T], for routers that go by the token's id.
  std::span<const int32_t> token_ids;
  // Where each sequence starts, then T. Empty means one sequence.
  std::span<const int64_t> sequence_offsets;

  // Some routers add noise or look at the whole batch only in training.
  Mode mode = Mode::kInference;
  // Picks a router's noise. The same counter gives the same routing.
  uint64_t random_counter = 0;
  // Experts a token for this call. 0 means the config's.
  int64_t top_k = 0;
  // Takes these experts instead of choosing. Their weights are computed afresh.
  const Routing* replay = nullptr;

  // For a router that keeps state: RouterTraits::state_size values for each
  // sequence, as an earlier pass left them. Empty means new sequences, whose
  // state is all 0.
  std::span<const float> router_state;
  // Gets the state after this pass. It may be the memory of `router_state`.
  std::span<float> next_router_state;
  // [E]: 0 marks an expert that is not in memory, for a router that asks.
  // Empty means to ask the layer's own weights.
  std::span<const uint8_t> resident;
  // Repeats an earlier pass, so the router does not observe it.
  bool recomputation = false;
};

inline int64_t SequencesIn(std::span<const int64_t> offsets) {
  return offsets.empty() ? 1 : std::ssize(offsets) - 1;
}

inline absl::Status CheckSequenceOffsets(std::span<const int64_t> offsets,
                                         int64_t tokens) {
  if (offsets.empty() || (offsets.front() == 0 && offsets.back() == tokens &&
                          std::ranges::is_sorted(offsets))) {
    return absl::OkStatus();
  }
  return Invalid("sequence_offsets must rise from 0 to the ", tokens,
                 " tokens");
}

}  // namespace moe

#endif  // MOE_ROUTING_BATCH_H_

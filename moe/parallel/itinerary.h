// Where the rows of one pass go. A token is sent once to each rank that holds
// any of its experts, and a ticket for each of those assignments goes with it.

#ifndef MOE_PARALLEL_ITINERARY_H_
#define MOE_PARALLEL_ITINERARY_H_

#include <cstdint>
#include <span>

#include "absl/status/statusor.h"
#include "moe/base/arena.h"
#include "moe/parallel/partition.h"
#include "moe/routing/plan.h"

namespace moe {

// How many items go to each rank, and come from each.
struct Traffic {
  Traffic Reversed() const { return {received, sent}; }

  int64_t total_received() const;

  std::span<const int64_t> sent;
  std::span<const int64_t> received;
};

// What the ranks tell each other about a pass.
struct Terms {
  DType type;  // Of the rows. All ranks must have the same.
  // Of a backward pass: its forward pass's `occasion`, the same on all ranks,
  int64_t follows = 0;
  // and what this rank wants back. All get what any wants.
  bool input_gradient = false;
  bool weight_gradient = false;
};

// A view of memory in an arena, all on the host.
struct Itinerary {
  // Every rank calls it, with the plan of its own tokens.
  static absl::StatusOr<Itinerary> Agree(const Partition& partition,
                                         const Plan& plan, int64_t token_count,
                                         Terms terms, Arena& arena);

  Terms terms;
  int64_t occasion;
  Traffic rows;
  Traffic tickets;

  // For the tokens of this rank:
  std::span<const int32_t> token_of_sent_row;
  std::span<const int32_t> ticket_of_plan_row;

  // For its experts. The plan's tokens are received rows, and each expert has
  // them in the order that one process with all the ranks' tokens would.
  Plan plan;
  std::span<const int32_t> ticket_of_own_row;  // Of each row of that plan.
  std::span<const int32_t> own_row_of_ticket;
  std::span<const int32_t> received_row_of_ticket;
};

}  // namespace moe

#endif  // MOE_PARALLEL_ITINERARY_H_

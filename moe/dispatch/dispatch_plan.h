// Where the rows of one pass go. A token is sent once to each rank that holds
// any of its experts, and a list of those assignments goes with it.

#ifndef MOE_DISPATCH_DISPATCH_PLAN_H_
#define MOE_DISPATCH_DISPATCH_PLAN_H_

#include <cstdint>
#include <span>

#include "absl/status/statusor.h"
#include "moe/base/arena.h"
#include "moe/parallel/partition.h"
#include "moe/routing/plan.h"

namespace moe {

// How many items go to each rank, and come from each.
struct SplitSizes {
  SplitSizes Reversed() const { return {received, sent}; }

  int64_t total_received() const;

  std::span<const int64_t> sent;
  std::span<const int64_t> received;
};

// What the ranks tell each other about a pass.
struct PassOptions {
  DType type;  // Of the rows. All ranks must have the same.
  // Of a backward pass: its forward pass's `pass_id`, the same on all ranks,
  int64_t forward_id = 0;
  // and what this rank wants back. All get what any wants.
  bool input_gradient = false;
  bool weight_gradient = false;
};

// A view of memory in an arena, all on the host.
struct DispatchPlan {
  // Every rank calls it, with the plan of its own tokens.
  static absl::StatusOr<DispatchPlan> Agree(const Partition& partition,
                                            const Plan& plan,
                                            int64_t token_count,
                                            PassOptions options, Arena& arena);

  PassOptions options;
  int64_t pass_id;
  SplitSizes rows;
  SplitSizes assignments;

  // For the tokens of this rank:
  std::span<const int32_t> token_of_sent_row;
  std::span<const int32_t> assignment_of_plan_row;

  // For its experts. The plan's tokens are received rows, and each expert has
  // them in the order that one process with all the ranks' tokens would.
  Plan plan;
  std::span<const int32_t> assignment_of_own_row;  // Of each row of that plan.
  std::span<const int32_t> own_row_of_assignment;
  std::span<const int32_t> received_row_of_assignment;
};

}  // namespace moe

#endif  // MOE_DISPATCH_DISPATCH_PLAN_H_

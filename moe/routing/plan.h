// A routing sorted by expert: all that experts and backends see of it. Each
// assignment is a row; an expert's rows are a group, in the order of tokens.

#ifndef MOE_ROUTING_PLAN_H_
#define MOE_ROUTING_PLAN_H_

#include <cstdint>
#include <span>

#include "moe/base/arena.h"
#include "moe/routing/routing.h"

namespace moe {

// A view of memory in an arena.
struct Plan {
  // One stable counting sort. `routing` is valid.
  static Plan FromRouting(const Routing& routing, int64_t expert_count,
                          Arena& arena);
  // One group, which holds every token with weight 1.
  static Plan Dense(int64_t token_count, Arena& arena);

  int64_t groups() const { return std::ssize(offsets) - 1; }
  int64_t rows() const { return offsets.back(); }
  float Weight(int64_t row) const {
    return weights.empty() ? 1.0F : weights[row];
  }

  std::span<const int64_t> offsets;  // [groups + 1]: where each group starts.
  std::span<const int32_t> tokens;   // The token of each row.
  std::span<const float> weights;    // Of each row; empty means all 1.
  // The row of each of the routing's assignments. Empty for a dense plan.
  std::span<const int64_t> row_of_assignment;
};

}  // namespace moe

#endif  // MOE_ROUTING_PLAN_H_

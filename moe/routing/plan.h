// A routing sorted by expert: all that experts and backends see of it. Each
// assignment is a row; an expert's rows are a group, in the order of tokens.
//
// On a device the host cannot read a plan's arrays, so rows() is only a bound
// there: rows that are in no group are unused. An array that would say nothing
// is left empty there: one group of all the rows, or row r being token r.

#ifndef MOE_ROUTING_PLAN_H_
#define MOE_ROUTING_PLAN_H_

#include <cstdint>
#include <span>

#include "moe/base/arena.h"
#include "moe/routing/routing.h"

namespace moe {

// Whether a tensor has a row for each of a plan's rows, or for each token.
enum class By : uint8_t { kRow, kToken };

// A view of memory in an arena.
struct Plan {
  // One stable counting sort. `routing` is valid, and all is in main memory.
  static Plan FromRouting(const Routing& routing, int64_t expert_count,
                          Arena& arena);
  // One group, which holds every token with weight 1.
  static Plan Dense(int64_t token_count, Arena& arena);

  // Some of the groups. Their rows keep their numbers.
  Plan Groups(int64_t first, int64_t count) const;
  // With every weight 1.
  Plan Unweighted() const;
  // The same groups, in which each row is a token of its own with weight 1.
  Plan RowsAsTokens(Arena& arena) const;

  int64_t groups() const {
    return offsets.empty() ? 1 : std::ssize(offsets) - 1;
  }
  int64_t rows() const {
    return device_rows < 0 ? offsets.back() : device_rows;
  }
  float Weight(int64_t row) const {
    return weights.empty() ? 1.0F : weights[row];
  }

  std::span<const int64_t> offsets;  // [groups + 1]: where each group starts.
  std::span<const int32_t> tokens;   // The token of each row.
  std::span<const float> weights;    // Of each row; empty means all 1.
  // The row of each of the routing's assignments. Empty for a dense plan.
  std::span<const int64_t> row_of_assignment;

  // The rest is only for a device, where the row of an assignment may be -1.
  int64_t device_rows = -1;
  // [T + 1]: each token's first assignment. If empty, each has `slots` of them.
  std::span<const int64_t> assignment_offsets;
  int64_t slots = 1;
};

}  // namespace moe

#endif  // MOE_ROUTING_PLAN_H_

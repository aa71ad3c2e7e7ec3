// A routing sorted by expert: all that experts and backends see of it. Each
// assignment is a row; an expert's rows are a group, in the order of tokens.
//
// A plan means the same on either side. rows() is what a tensor needs to have a
// row for each, and rows in no group are unused. An empty array says the
// trivial thing: one group of all the rows, row r is token r, every weight
// is 1.
//
// A plan in main memory promises more: it has its offsets and tokens, and its
// last group ends at rows().

#ifndef MOE_ROUTING_PLAN_H_
#define MOE_ROUTING_PLAN_H_

#include <cstdint>
#include <span>

#include "moe/base/arena.h"
#include "moe/base/context.h"
#include "moe/routing/routing.h"

namespace moe {

// Whether a tensor has a row for each of a plan's rows, or for each token.
enum class By : uint8_t { kRow, kToken };

// A view of memory in an arena.
struct Plan {
  // One stable counting sort, in main memory, with the same result for any
  // number of threads. `routing` is valid. `keep` may be the context's scratch.
  static Plan FromRouting(Context& context, const Routing& routing,
                          int64_t expert_count, Arena& keep);
  static Plan FromSlots(Context& context, const SlotRouting& routing,
                        int64_t expert_count, Arena& keep);
  // On this thread alone.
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
  int64_t rows() const { return in_main_memory() ? offsets.back() : row_bound; }
  bool in_main_memory() const { return row_bound < 0; }
  float Weight(int64_t row) const {
    return weights.empty() ? 1.0F : weights[row];
  }

  std::span<const int64_t> offsets;  // [groups + 1]: where each group starts.
  std::span<const int32_t> tokens;   // The token of each row.
  std::span<const float> weights;    // Of each row; empty means all 1.

  // The way back, from tokens to rows.
  // The row of each of the routing's assignments, or -1 for an unused slot.
  std::span<const int64_t> row_of_assignment;
  // [T + 1]: each token's first assignment. If empty, each has `slots` of them.
  std::span<const int64_t> assignment_offsets;
  int64_t slots = 1;

  // rows(), where the host cannot read `offsets`.
  int64_t row_bound = -1;
};

}  // namespace moe

#endif  // MOE_ROUTING_PLAN_H_

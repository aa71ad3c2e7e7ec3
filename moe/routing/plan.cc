#include "moe/routing/plan.h"

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <span>

namespace moe {

Plan Plan::FromRouting(const Routing& routing, int64_t expert_count,
                       Arena& arena) {
  // Counted two places up and advanced one place up, an entry ends as the
  // start of its own group.
  const std::span<int64_t> offsets = arena.Allocate<int64_t>(expert_count + 2);
  std::ranges::fill(offsets, 0);
  for (const int32_t expert : routing.experts) ++offsets[expert + 2];
  std::partial_sum(offsets.begin(), offsets.end(), offsets.begin());

  const std::span<int32_t> tokens =
      arena.Allocate<int32_t>(routing.assignments());
  const std::span<float> weights = arena.Allocate<float>(routing.assignments());
  const std::span<int64_t> rows =
      arena.Allocate<int64_t>(routing.assignments());
  for (int32_t token = 0; token < routing.tokens(); ++token) {
    for (int64_t i = routing.offsets[token]; i < routing.offsets[token + 1];
         ++i) {
      const int64_t row = rows[i] = offsets[routing.experts[i] + 1]++;
      tokens[row] = token;
      weights[row] = routing.weights[i];
    }
  }
  return {offsets.first(expert_count + 1), tokens, weights, rows};
}

Plan Plan::Dense(int64_t token_count, Arena& arena) {
  if (arena.device() != nullptr) return {.device_rows = token_count};
  const std::span<int64_t> offsets = arena.Allocate<int64_t>(2);
  offsets[0] = 0;
  offsets[1] = token_count;
  return Plan{offsets}.RowsAsTokens(arena);
}

Plan Plan::Groups(int64_t first, int64_t count) const {
  Plan part = *this;
  part.offsets = offsets.subspan(first, count + 1);
  return part;
}

Plan Plan::Unweighted() const {
  Plan plan = *this;
  plan.weights = {};
  return plan;
}

Plan Plan::RowsAsTokens(Arena& arena) const {
  if (arena.device() != nullptr)
    return {.offsets = offsets, .device_rows = rows()};
  const std::span<int32_t> numbers = arena.Allocate<int32_t>(rows());
  std::iota(numbers.begin(), numbers.end(), 0);
  return {offsets, numbers};
}

}  // namespace moe

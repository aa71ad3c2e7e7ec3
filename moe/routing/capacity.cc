#include "moe/routing/capacity.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <span>

#include "moe/routing/plan.h"
#include "moe/routing/selection.h"

namespace moe {

Capacity::Capacity(Options& options)
    : fixed_(options.Int("capacity", 0,
                         "most tokens for one expert; 0 for no limit",
                         {.min = 0})),
      factor_(options.Float("capacity_factor", 0,
                            "the same, as a multiple of the even load",
                            {.min = 0})),
      per_sequence_(options.Choice<bool>(
          "capacity_scope", {{"batch", false}, {"sequence", true}},
          "the tokens that compete for an expert")),
      policy_(options.Choice<Policy>("drop_policy",
                                     {{"lowest_weight", Policy::kLowestWeight},
                                      {"latest", Policy::kLatest}},
                                     "which tokens a full expert drops")) {
  if (fixed_ > 0 && factor_ > 0) {
    options.Refuse("capacity", "cannot be set together with capacity_factor");
  }
}

int64_t Capacity::Seats(int64_t tokens, int64_t experts, int64_t top_k) const {
  if (fixed_ > 0) return fixed_;
  // In f32, 1.1 is a little more than 1.1, which must not add a seat.
  constexpr double kSlack = 1 - double{std::numeric_limits<float>::epsilon()};
  const double seats = std::ceil(kSlack * factor_ * tokens * top_k / experts);
  return static_cast<int64_t>(std::min<double>(seats, tokens));
}

Capacity::Result Capacity::Apply(const Routing& choices,
                                 std::span<const int64_t> sequence_offsets,
                                 int64_t experts, int64_t top_k, Arena& keep,
                                 Arena& scratch) const {
  const auto offsets = keep.Allocate<int64_t>(choices.tokens() + 1);
  const auto ids = keep.Allocate<int32_t>(choices.assignments());
  const auto weights = keep.Allocate<float>(choices.assignments());
  const auto origins = keep.Allocate<int64_t>(choices.assignments());

  const Arena::Scope scope(scratch);
  const auto priority = [&](float weight, int64_t token) {
    return Priority(policy_ == Policy::kLatest ? 0 : weight, token);
  };
  const Plan plan = Plan::FromRouting(choices, experts, scratch);
  const auto queue = scratch.Allocate<uint64_t>(choices.tokens());
  const auto cutoffs = scratch.Allocate<uint64_t>(experts);
  // For each expert, the first of its rows in the plan that is still to come.
  const auto next = scratch.Allocate<int64_t>(experts);
  std::ranges::copy(plan.offsets.first(experts), next.begin());

  int64_t kept = offsets[0] = 0;
  const auto seat = [&](int64_t begin, int64_t end) {
    const int64_t seats = Seats(end - begin, experts, top_k);
    for (int64_t expert = 0; expert < experts; ++expert) {
      int64_t load = 0;
      for (int64_t& row = next[expert];
           row < plan.offsets[expert + 1] && plan.tokens[row] < end; ++row) {
        queue[load++] = priority(plan.weights[row], plan.tokens[row]);
      }
      cutoffs[expert] = Cutoff(queue.first(load), seats);
    }
    for (int64_t token = begin; token < end; ++token) {
      for (const int64_t i : choices.AssignmentsOf(token)) {
        if (priority(choices.weights[i], token) < cutoffs[choices.experts[i]])
          continue;
        ids[kept] = choices.experts[i];
        weights[kept] = choices.weights[i];
        origins[kept++] = i;
      }
      offsets[token + 1] = kept;
    }
  };
  if (per_sequence_ && !sequence_offsets.empty()) {
    for (size_t i = 1; i < sequence_offsets.size(); ++i)
      seat(sequence_offsets[i - 1], sequence_offsets[i]);
  } else {
    seat(0, choices.tokens());
  }
  return {{offsets, ids.first(kept), weights.first(kept)}, origins.first(kept)};
}

}  // namespace moe

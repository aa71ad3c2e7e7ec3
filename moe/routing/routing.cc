#include "moe/routing/routing.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <numeric>
#include <span>
#include <vector>

#include "moe/base/status.h"

namespace moe {

float Routing::WeightOf(int64_t token, int32_t expert) const {
  float weight = 0;
  for (const int64_t i : AssignmentsOf(token)) {
    if (experts[i] == expert) weight += weights[i];
  }
  return weight;
}

std::vector<int64_t> Routing::TokensOf(int32_t expert) const {
  std::vector<int64_t> found;
  for (int64_t token = 0; token < tokens(); ++token) {
    if (std::ranges::count(ExpertsOf(token), expert) > 0)
      found.push_back(token);
  }
  return found;
}

std::vector<int64_t> Routing::Load(int64_t expert_count) const {
  std::vector<int64_t> load(expert_count);
  for (const int32_t expert : experts) ++load[expert];
  return load;
}

absl::Status Routing::Check(int64_t token_count, int64_t expert_count,
                            Arena& scratch) const {
  if (std::ssize(offsets) != token_count + 1) {
    return Invalid("the routing has ", offsets.size(), " offsets, but ",
                   token_count, " tokens need ", token_count + 1);
  }
  if (offsets.front() != 0 || offsets.back() != assignments() ||
      !std::ranges::is_sorted(offsets)) {
    return Invalid("the routing's offsets must rise from 0 to its ",
                   assignments(), " assignments");
  }
  const Arena::Scope scope(scratch);
  const std::span<int64_t> last_token = scratch.Allocate<int64_t>(expert_count);
  std::ranges::fill(last_token, -1);
  for (int64_t token = 0; token < token_count; ++token) {
    for (const int32_t expert : ExpertsOf(token)) {
      if (expert < 0 || expert >= expert_count) {
        return Invalid("token ", token, " goes to expert ", expert,
                       ", but the experts are 0 to ", expert_count - 1);
      }
      if (last_token[expert] == token) {
        return Invalid("token ", token, " goes to expert ", expert, " twice");
      }
      last_token[expert] = token;
    }
  }
  return absl::OkStatus();
}

Routing SlotRouting::ToRouting(int64_t expert_count, Arena& arena) const {
  const auto offsets = arena.Allocate<int64_t>(tokens() + 1);
  const auto used_experts = arena.Allocate<int32_t>(std::ssize(experts));
  const auto used_weights = arena.Allocate<float>(std::ssize(experts));
  int64_t used = offsets[0] = 0;
  for (int64_t token = 0; token < tokens(); offsets[++token] = used) {
    for (int64_t i = token * slots; i < (token + 1) * slots; ++i) {
      if (!IsUsed(experts[i], expert_count)) continue;
      used_experts[used] = experts[i];
      used_weights[used++] = weights.empty() ? 0 : weights[i];
    }
  }
  return {offsets, used_experts.first(used), used_weights.first(used)};
}

OwnedRouting::OwnedRouting(const Routing& routing)
    : offsets(routing.offsets.begin(), routing.offsets.end()),
      experts(routing.experts.begin(), routing.experts.end()),
      weights(routing.weights.begin(), routing.weights.end()) {}

absl::StatusOr<OwnedRouting> OwnedRouting::FromTopK(
    int64_t width, std::span<const int32_t> ids,
    std::span<const float> weights) {
  if (width < 1 || ids.size() % width != 0 ||
      (!weights.empty() && ids.size() != weights.size())) {
    return Invalid(ids.size(), " ids and ", weights.size(),
                   " weights do not make rows of ", width);
  }
  Arena arena;
  return OwnedRouting(SlotRouting{width, ids, weights}.ToRouting(
      std::numeric_limits<int64_t>::max(), arena));
}

TopKTable::TopKTable(const Routing& routing, int64_t least_width)
    : width(least_width) {
  for (int64_t token = 0; token < routing.tokens(); ++token) {
    width = std::max<int64_t>(width, std::ssize(routing.ExpertsOf(token)));
  }
  ids.assign(routing.tokens() * width, -1);
  weights.assign(ids.size(), 0);
  std::vector<int64_t> order;
  for (int64_t token = 0; token < routing.tokens(); ++token) {
    order.resize(routing.ExpertsOf(token).size());
    std::iota(order.begin(), order.end(), routing.offsets[token]);
    std::ranges::stable_sort(order, std::ranges::greater(),
                             [&](int64_t assignment) {
                               return std::isnan(routing.weights[assignment])
                                          ? INFINITY
                                          : routing.weights[assignment];
                             });
    for (size_t slot = 0; slot < order.size(); ++slot) {
      ids[token * width + slot] = routing.experts[order[slot]];
      weights[token * width + slot] = routing.weights[order[slot]];
    }
  }
}

}  // namespace moe

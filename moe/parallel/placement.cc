#include "moe/parallel/placement.h"

#include <algorithm>
#include <cstdint>
#include <functional>
#include <numeric>
#include <span>
#include <utility>
#include <vector>

#include "moe/base/status.h"
#include "moe/base/tensor.h"

namespace moe {
namespace {

// Below, an item is an expert or a node group, and a bin is a rank. Loads are
// doubles, since no sum of counts can overflow those.

// Heaviest first, each to the lightest bin that has room.
std::vector<int32_t> FillGreedily(std::span<const double> loads,
                                  std::span<double> totals) {
  const int64_t room = CeilDiv(std::ssize(loads), std::ssize(totals));
  std::vector<int32_t> order(loads.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(),
                           [&](int32_t item) { return loads[item]; });
  std::vector<int32_t> bins(loads.size());
  std::vector<int64_t> sizes(totals.size());
  for (const int32_t item : order) {
    int32_t best = -1;
    for (int32_t bin = 0; bin < std::ssize(totals); ++bin) {
      if (sizes[bin] == room) continue;
      if (best < 0 || std::pair(totals[bin], sizes[bin]) <
                          std::pair(totals[best], sizes[best])) {
        best = bin;
      }
    }
    bins[item] = best;
    totals[best] += loads[item];
    ++sizes[best];
  }
  return bins;
}

// Makes the swap that relieves the heaviest bin most, if any does.
bool Swap(std::span<const double> loads, std::span<int32_t> bins,
          std::span<double> totals) {
  const auto heaviest = std::ranges::max_element(totals) - totals.begin();
  double best = totals[heaviest];
  std::pair<size_t, size_t> pair;
  for (size_t out = 0; out < loads.size(); ++out) {
    for (size_t in = 0; bins[out] == heaviest && in < loads.size(); ++in) {
      const double moved = loads[out] - loads[in];
      const double peak =
          std::max(totals[heaviest] - moved, totals[bins[in]] + moved);
      if (peak >= best) continue;
      best = peak;
      pair = {out, in};
    }
  }
  const auto [out, in] = pair;
  totals[bins[out]] -= loads[out] - loads[in];
  totals[bins[in]] += loads[out] - loads[in];
  std::swap(bins[out], bins[in]);
  return out != in;
}

std::vector<int32_t> Pack(std::span<const double> loads, int64_t bin_count) {
  constexpr int kMostSwaps = 256;
  const int64_t items = std::ssize(loads);
  std::vector<int32_t> in_order(items);
  std::vector<double> in_order_totals(bin_count);
  for (int64_t item = 0; item < items; ++item) {
    in_order[item] = static_cast<int32_t>(item * bin_count / items);
    in_order_totals[in_order[item]] += loads[item];
  }
  std::vector<double> totals(bin_count);
  std::vector<int32_t> bins = FillGreedily(loads, totals);
  for (int swaps = 0; swaps < kMostSwaps && Swap(loads, bins, totals);) ++swaps;
  return std::ranges::max(totals) < std::ranges::max(in_order_totals)
             ? bins
             : in_order;
}

std::vector<int32_t> PlaceGroups(std::span<const double> loads,
                                 int64_t group_size, int ranks) {
  std::vector<double> of_groups(CeilDiv(std::ssize(loads), group_size));
  for (size_t e = 0; e < loads.size(); ++e)
    of_groups[e / group_size] += loads[e];
  const std::vector<int32_t> bins = Pack(of_groups, ranks);
  std::vector<int32_t> owners(loads.size());
  for (size_t e = 0; e < loads.size(); ++e) owners[e] = bins[e / group_size];
  return owners;
}

// For fewer groups than ranks, all of the full size.
std::vector<int32_t> PlaceWithinGroups(std::span<const double> loads,
                                       int64_t group_size, int ranks) {
  const int64_t groups = std::ssize(loads) / group_size;
  std::vector<int32_t> owners;
  for (int64_t group = 0; group < groups; ++group) {
    const int64_t first = group * ranks / groups;
    for (const int32_t bin : Pack(loads.subspan(group * group_size, group_size),
                                  (group + 1) * ranks / groups - first)) {
      owners.push_back(static_cast<int32_t>(first + bin));
    }
  }
  return owners;
}

}  // namespace

absl::StatusOr<Placement> Placement::Create(int64_t experts, int64_t group_size,
                                            int ranks,
                                            std::span<const int64_t> load) {
  if (ranks < 1 || ranks > experts || group_size < 1) {
    return Invalid("cannot divide ", experts, " experts among ", ranks,
                   " ranks: each needs at least one");
  }
  if (!load.empty() && std::ssize(load) != experts) {
    return Invalid("the load to place by has ", load.size(),
                   " counts, but there are ", experts, " experts");
  }
  if (!load.empty() && std::ranges::min(load) < 0) {
    return Invalid("the load to place by has the count ",
                   std::ranges::min(load));
  }
  std::vector<double> loads(load.begin(), load.end());
  loads.resize(experts);
  Placement placement;
  if (CeilDiv(experts, group_size) >= ranks) {
    placement.owners_ = PlaceGroups(loads, group_size, ranks);
  } else if (experts % group_size == 0) {
    placement.owners_ = PlaceWithinGroups(loads, group_size, ranks);
  } else {  // Identity experts, which no rank holds, fill up the last group.
    placement.owners_ = Pack(loads, ranks);
  }
  placement.held_.resize(ranks);
  for (int32_t e = 0; e < experts; ++e)
    placement.held_[placement.owners_[e]].push_back(e);
  return placement;
}

double Placement::Imbalance(std::span<const int64_t> load) const {
  std::vector<double> totals(held_.size());
  for (int64_t e = 0; e < experts(); ++e)
    totals[owners_[e]] += static_cast<double>(load[e]);
  const double all = std::reduce(totals.begin(), totals.end());
  if (all == 0) return 1;
  return std::ranges::max(totals) * static_cast<double>(totals.size()) / all;
}

}  // namespace moe

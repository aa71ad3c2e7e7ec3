#include "moe/plugin/router.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "moe/routing/gate_formulas.h"
#include "moe/simd/rows.h"
#include "moe/simd/top_k.h"

namespace moe {

HostParameter* Router::Setup::AddBuffer(std::string_view name,
                                        std::vector<int64_t> shape,
                                        float initial) const {
  return parameters.AddHost({.name = absl::StrCat("router.", name),
                             .shape = std::move(shape),
                             .trainable = false,
                             .initial_mean = initial});
}

const HostParameter* Router::Setup::AddParameter(std::string_view name,
                                                 std::vector<int64_t> shape,
                                                 float mean,
                                                 float deviation) const {
  return parameters.AddHost({.name = absl::StrCat("router.", name),
                             .shape = std::move(shape),
                             .initial_mean = mean,
                             .initial_deviation = deviation});
}

int Router::Setup::AddProjection(std::string_view name, int64_t rows,
                                 float deviation) {
  projections.push_back({std::string(name), rows, deviation});
  return static_cast<int>(projections.size()) - 1;
}

void Router::ReadScore(Options& options, Score fallback) {
  // In the order of the enum.
  const std::array<std::string, 3> names = {"softmax", "sigmoid",
                                            "sqrt_softplus"};
  gating_.score = static_cast<Score>(options.Index(
      "score", names, static_cast<size_t>(fallback), "score function"));
}

void Router::ReadBiasOptions(Options& options, bool on_by_default) {
  gating_.selection_bias = options.Bool(
      "selection_bias", on_by_default, "choose by score plus a balancing bias");
  gating_.bias_update_rate = options.Float(
      "bias_update_rate", 0.001, "how far a step moves the bias", {.min = 0});
}

void Router::ReadTopKOptions(const Setup& setup, Score fallback) {
  Options& options = setup.options;
  ReadScore(options, fallback);
  ReadBiasOptions(options, /*on_by_default=*/gating_.score != Score::kSoftmax);

  GroupLimit& groups = gating_.groups;
  groups.count = options.Int("node_groups", 1, "equal groups of experts",
                             {.max = kMostGroups});
  groups.kept = options.Int("max_nodes_per_token", 0,
                            "groups that a token keeps; 0 for all");
  const int64_t top_n = options.Int(
      "group_top_n", 2, "n for the group score top_n", {1, kMostGroups});
  groups.top = options.Choice<int64_t>(
      "group_score", {{"top2", 2}, {"max", 1}, {"top_n", top_n}},
      "a group's score is the sum of its best");
  if (top_n != 2 && groups.top != top_n)
    options.Refuse("group_top_n", "group_score is not \"top_n\"");

  const int64_t group_size = setup.experts / std::max<int64_t>(groups.count, 1);
  if (groups.count > 1 && setup.experts % groups.count != 0) {
    options.Refuse("node_groups",
                   absl::StrCat("must divide the ", setup.experts, " experts"));
  } else if (groups.limits() && groups.kept * group_size < setup.top_k) {
    options.Refuse("max_nodes_per_token",
                   absl::StrCat("that leaves ", groups.kept * group_size,
                                " experts for a top_k of ", setup.top_k));
  }
}

void SelectingRouter::Merits(const RouterInput& input, int64_t token,
                             std::span<float> merits) const {
  const bool biased = !input.selection_bias.empty();
  std::ranges::copy(gate_formulas::ChoosesByLogits(gating_, biased)
                        ? input.LogitsOf(token)
                        : input.ScoresOf(token),
                    merits.begin());
  if (biased) AddScaled(1, DType::kF32, input.selection_bias.data(), merits);
  const GroupLimit& groups = gating_.groups;
  if (groups.limits())
    MaskGroups(merits, groups.count, groups.kept, groups.top);
}

}  // namespace moe

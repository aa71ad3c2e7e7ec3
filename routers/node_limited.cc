// Experts form equal groups, one for each node, and a token takes its experts
// from its best few groups. That bounds the traffic between nodes.

#include <algorithm>
#include <cstdint>

#include "absl/strings/str_cat.h"
#include "moe/plugin/router.h"
#include "moe/simd/top_k.h"

namespace moe {
namespace {

class NodeLimited final : public Router {
 public:
  explicit NodeLimited(Setup& setup) {
    Options& options = setup.options;
    ReadScore(options);
    ReadBiasOptions(options,
                    /*on_by_default=*/gating_.score != Score::kSoftmax);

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

    const int64_t group_size =
        setup.experts / std::max<int64_t>(groups.count, 1);
    if (groups.count > 1 && setup.experts % groups.count != 0) {
      options.Refuse("node_groups", absl::StrCat("must divide the ",
                                                 setup.experts, " experts"));
    } else if (groups.limits() && groups.kept * group_size < setup.top_k) {
      options.Refuse("max_nodes_per_token",
                     absl::StrCat("that leaves ", groups.kept * group_size,
                                  " experts for a top_k of ", setup.top_k));
    }
  }
};

MOE_REGISTER_ROUTER(NodeLimited, "node_limited",
                    "top-K within a token's best groups (DeepSeek-V3)");

}  // namespace
}  // namespace moe

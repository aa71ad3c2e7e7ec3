// Experts form equal groups, one for each node, and a token takes its experts
// from its best few groups. That bounds the traffic between nodes.

#include "moe/plugin/router.h"

namespace moe {
namespace {

class NodeLimited final : public Router {
 public:
  explicit NodeLimited(Setup& setup) {
    ReadTopKOptions(setup, Score::kSigmoid);
  }
};

MOE_REGISTER_ROUTER(NodeLimited, "node_limited",
                    "top-K within a token's best groups (DeepSeek-V3)");

}  // namespace
}  // namespace moe

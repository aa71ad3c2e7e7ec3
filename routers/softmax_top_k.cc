// Softmax over all the experts, then the K largest, renormalised to sum to 1.

#include "moe/plugin/router.h"

namespace moe {
namespace {

class SoftmaxTopK final : public Router {
 public:
  explicit SoftmaxTopK(Setup& /*setup*/) { gating_.score = Score::kSoftmax; }
};

MOE_REGISTER_ROUTER(SoftmaxTopK, "softmax_top_k",
                    "the K largest of a softmax (Mixtral, Qwen)");

}  // namespace
}  // namespace moe

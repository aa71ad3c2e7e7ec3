// Balancing without an auxiliary loss: experts are chosen by score plus a bias
// that follows their load, and weighed by the score alone.

#include "moe/plugin/router.h"

namespace moe {
namespace {

class SigmoidAuxFree final : public Router {
 public:
  explicit SigmoidAuxFree(Setup& setup) {
    gating_.score = setup.options.Choice<Score>(
        "score",
        {{"sigmoid", Score::kSigmoid}, {"sqrt_softplus", Score::kSqrtSoftplus}},
        "score function");
    ReadBiasOptions(setup.options, /*on_by_default=*/true);
  }
};

MOE_REGISTER_ROUTER(SigmoidAuxFree, "sigmoid_aux_free",
                    "sigmoid scores, balanced by a selection bias");

}  // namespace
}  // namespace moe

// Balancing by a bias on the logits, as in Kolibri: experts are chosen by logit
// plus bias, and weighed by the score alone.

#include <algorithm>
#include <cstdint>
#include <functional>
#include <span>

#include "moe/plugin/router.h"

namespace moe {
namespace {

class BiasedLogits final : public SelectingRouter {
 public:
  explicit BiasedLogits(Setup& setup) {
    ReadScore(setup.options);
    ReadBiasOptions(setup.options, /*on_by_default=*/true);
  }

  absl::Status Select(Context& context, const RouterInput& input,
                      Selection& selection) const override {
    input.ForEachToken(context, [&](int64_t token, std::span<float> row) {
      std::ranges::copy(input.LogitsOf(token), row.begin());
      std::ranges::transform(row, input.selection_bias, row.begin(),
                             std::plus());
      selection.AddTopK(token, row, input.top_k);
    });
    return absl::OkStatus();
  }
};

MOE_REGISTER_ROUTER(BiasedLogits, "biased_logits",
                    "top-K of logit plus a selection bias (Kolibri)");

}  // namespace
}  // namespace moe

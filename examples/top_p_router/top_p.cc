// A token takes experts by falling probability until they add up to p, and at
// most top_k of them. So an easy token costs less than a hard one.

#include <algorithm>
#include <utility>

#include "moe/plugin/router.h"

namespace {

class TopP final : public moe::SelectingRouter {
 public:
  explicit TopP(Setup& setup)
      : p_(setup.options.Float("p", 0.4, "probability to cover", {1e-6, 1})) {}

  absl::Status Select(moe::Context& context, const moe::RouterInput& input,
                      moe::Selection& selection) const override {
    input.ForEachToken(context, [&](int64_t token, std::span<float> left) {
      std::ranges::copy(input.ScoresOf(token), left.begin());
      float covered = 0;
      for (int64_t k = 0; k < input.top_k && covered < p_; ++k) {
        selection.AddTopK(token, left, 1);
        covered += std::exchange(left[selection.Of(token).back()], -1);
      }
    });
    return absl::OkStatus();
  }

 private:
  float p_;
};

MOE_REGISTER_ROUTER(TopP, "top_p", "as many experts as it takes to cover p");

}  // namespace

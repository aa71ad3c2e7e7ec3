// Prefers the experts that are in memory (after Skliar et al., "Mixture of
// Cache-Conditional Experts"). In the ranking, the others lose a part of the
// sequence's mean top-K score. A handicap on scores, unlike one on logits,
// displaces only experts that weigh little. Weights come from the true scores.

#include <algorithm>
#include <cmath>

#include "moe/plugin/router.h"
#include "moe/simd/top_k.h"

namespace moe {
namespace {

class CacheAware final : public SelectingRouter {
 public:
  explicit CacheAware(Setup& setup)
      : strength_(setup.options.Float(
            "strength", 0.32, "the part that an absent expert loses", {0})) {
    ReadTopKOptions(setup);
    traits_.reads_residency = true;
    traits_.state_size = 2;  // The mean score, and the tokens in that mean.
  }

  absl::Status Select(Context& context, const RouterInput& input,
                      Selection& selection) const override {
    const auto merits = context.scratch().Allocate<float>(input.experts());
    const auto best = context.scratch().Allocate<int32_t>(input.top_k);
    const bool plain = !gating_.selection_bias && !gating_.groups.limits();
    for (int64_t s = 0; s < input.sequences(); ++s) {
      float& mean = input.next_state.Row(s)[0];
      float& count = input.next_state.Row(s)[1];
      for (const int64_t t : input.TokensOf(s)) {
        std::ranges::copy(input.ScoresOf(t), merits.begin());
        if (!plain) Merits(input, t, merits);
        float score = 0;
        for (const int32_t expert : TopK(merits, best))
          score += input.ScoresOf(t)[expert] / input.top_k;
        if (std::isfinite(score)) mean += (score - mean) / ++count;
        for (int64_t e = 0; e < input.experts(); ++e) {
          if (!input.resident[e]) merits[e] -= strength_ * mean;
        }
        selection.AddTopK(t, merits, input.top_k);
      }
    }
    return absl::OkStatus();
  }

 private:
  float strength_;
};

MOE_REGISTER_ROUTER(CacheAware, "cache_aware",
                    "top-K that prefers the experts in memory");

}  // namespace
}  // namespace moe

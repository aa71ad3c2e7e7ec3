// Prefers the experts that are in memory (Skliar et al., "Mixture of
// Cache-Conditional Experts"). In the ranking, the others lose a part of the
// sequence's mean range of merits. The weights come from the true scores.

#include <algorithm>
#include <cmath>

#include "moe/plugin/router.h"

namespace moe {
namespace {

class CacheAware final : public SelectingRouter {
 public:
  explicit CacheAware(Setup& setup)
      : strength_(setup.options.Float(
            "strength", 0.2, "the part that an absent expert loses", {0, 2})),
        keep_(setup.options.Int("keep", CeilDiv(setup.top_k, 4),
                                "best experts that lose nothing", {0})) {
    ReadTopKOptions(setup);
    traits_.reads_residency = true;
    traits_.state_size = 2;  // The mean range, and the tokens in that mean.
  }

  absl::Status Select(Context& context, const RouterInput& input,
                      Selection& selection) const override {
    const auto merits = context.scratch().Allocate<float>(input.experts());
    const auto ranked = context.scratch().Allocate<float>(input.experts());
    for (int64_t s = 0; s < input.sequences(); ++s) {
      float& mean = input.next_state.Row(s)[0];
      float& count = input.next_state.Row(s)[1];
      for (const int64_t t : input.TokensOf(s)) {
        Merits(input, t, merits);
        std::ranges::copy(merits, ranked.begin());
        const std::span open(ranked.begin(),
                             std::ranges::remove(ranked, -INFINITY).begin());
        const float range = NthLargest(open, 0) - NthLargest(open, open.size());
        if (std::isfinite(range)) mean += (range - mean) / ++count;
        const float bar = keep_ > 0 ? NthLargest(open, keep_ - 1) : INFINITY;
        for (int64_t e = 0; e < input.experts(); ++e) {
          if (!input.resident[e] && merits[e] < bar)
            merits[e] -= strength_ * mean;
        }
        selection.AddTopK(t, merits, input.top_k);
      }
    }
    return absl::OkStatus();
  }

 private:
  float strength_;
  int64_t keep_;
};

MOE_REGISTER_ROUTER(CacheAware, "cache_aware",
                    "top-K that prefers the experts in memory");

}  // namespace
}  // namespace moe

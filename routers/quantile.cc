// Each step moves an expert's threshold to where its load would have been even.

#include <numeric>

#include "moe/plugin/router.h"

namespace moe {
namespace {

class Quantile final : public SelectingRouter, public Observer {
 public:
  explicit Quantile(Setup& setup)
      : Observer(setup.experts + 1),  // Targets times tokens, then the tokens.
        momentum_(setup.options.Float("momentum", 0, "of thresholds", {0, 1})),
        thresholds_(setup.AddBuffer("thresholds", {setup.experts})) {
    ReadScore(setup.options, Score::kSoftmax);
  }

  absl::Status Select(Context& context, const RouterInput& input,
                      Selection& selection) const override {
    input.ForEachToken(context, [&](int64_t t, std::span<float> row) {
      Subtract(input.LogitsOf(t), thresholds_->values(), row);
      selection.AddTopK(t, row, input.top_k);
    });
    return absl::OkStatus();
  }

  void Observe(Context& context, const RouterInput& input, const Routing&,
               std::span<double> sums) const override {
    const int64_t tokens = input.tokens(), share = tokens * input.top_k;
    sums.back() = tokens;
    const auto bars = context.scratch().Allocate<float>(tokens);
    const auto leads = context.scratch().Allocate<float>(tokens);
    input.ForEachToken(context, [&](int64_t t, std::span<float> row) {
      Subtract(input.LogitsOf(t), thresholds_->values(), row);
      bars[t] = NthLargest(row, input.top_k);
    });
    for (int64_t e = 0; e < input.experts(); ++e) {
      for (int64_t t = 0; t < tokens; ++t)
        leads[t] = input.LogitsOf(t)[e] - bars[t];
      sums[e] = tokens * double{NthLargest(leads, share / input.experts())};
    }
  }

  void Learn(std::span<const double> sums) override {
    const std::span<float> now = thresholds_->mutable_values();
    const double mean = std::reduce(sums.begin(), sums.end() - 1) / now.size();
    for (size_t e = 0; e < now.size() && sums.back() > 0; ++e)
      now[e] = std::lerp((sums[e] - mean) / sums.back(), now[e], momentum_);
  }

 private:
  float momentum_;
  HostParameter* thresholds_;
};

MOE_REGISTER_ROUTER(Quantile, "quantile", "top-K above balancing thresholds");

}  // namespace
}  // namespace moe

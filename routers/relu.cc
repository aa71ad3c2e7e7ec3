// A token uses every expert whose logit is positive, with that logit as its
// weight (Wang et al., "ReMoE: Fully Differentiable Mixture-of-Experts with
// ReLU Routing"). K is a target for the mean. Training meets it with a penalty,
//
//   strength / T * the sum over tokens t and experts e of f_e * weight_te,
//
// where f_e is the expert's load over the even load T * K / E. Once a step the
// strength is multiplied or divided by a constant.

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <span>

#include "moe/base/status.h"
#include "moe/plugin/router.h"

namespace moe {
namespace {

class Relu final : public WeighingRouter {
 public:
  explicit Relu(Setup& setup)
      : target_(setup.top_k),
        growth_(setup.options.Float(
            "penalty_growth", 1.2, "factor by which a step changes the penalty",
            {1, 100})),
        strength_(setup.AddBuffer(
            "penalty", {1},
            setup.options.Float("initial_penalty", 1e-8,
                                "strength of the sparsity penalty; 0 for none",
                                {0, kStrongest}))) {
    traits_.has_loss = true;
  }

  absl::Status Select(Context& context, const RouterInput& input,
                      Selection& selection) const override {
    if (input.top_k != target_) {
      return Invalid("the batch's top_k is ", input.top_k,
                     ", but only training changes how many experts it takes");
    }
    input.ForEachToken(context, [&](int64_t token, std::span<float>) {
      for (int32_t expert = 0; expert < input.experts(); ++expert) {
        // Written so that NaN is chosen, and stays visible.
        if (!(input.LogitsOf(token)[expert] <= 0)) selection.Add(token, expert);
      }
    });
    return absl::OkStatus();
  }

  void Weigh(Context& context, const RouterInput& input, const Routing& chosen,
             std::span<float> weights) const override {
    input.ForEachToken(context, [&](int64_t token, std::span<float>) {
      for (const int64_t i : chosen.AssignmentsOf(token)) {
        weights[i] = std::max(input.LogitsOf(token)[chosen.experts[i]], 0.0F);
      }
    });
  }

  void WeighBackward(Context& context, const RouterInput& input,
                     const Routing& chosen, std::span<const float> grad_weights,
                     const LogitGradients& grad) const override {
    input.ForEachToken(context, [&](int64_t token, std::span<float>) {
      for (const int64_t i : chosen.AssignmentsOf(token)) {
        const int32_t expert = chosen.experts[i];
        if (input.LogitsOf(token)[expert] <= 0) continue;  // Only if replayed.
        grad.logits.Row(token)[expert] += grad_weights[i];
      }
    });
  }

  double Loss(Context& /*context*/, const RouterLossInput& input,
              Tensor grad_logits) const override {
    const double tokens = input.tokens;
    const double penalty_per_load = strength_->values()[0] * input.logits.cols /
                                    (target_ * tokens * tokens);
    double loss = 0;
    for (int64_t token = 0; token < input.chosen.tokens(); ++token) {
      for (const int32_t expert : input.chosen.ExpertsOf(token)) {
        const float logit = input.logits.Row(token)[expert];
        if (logit <= 0) continue;  // Only if replayed.
        const double slope = penalty_per_load * input.load[expert];
        loss += slope * logit;
        if (grad_logits.present()) grad_logits.Row(token)[expert] += slope;
      }
    }
    return loss;
  }

  void Update(std::span<const int64_t> load, int64_t tokens) override {
    const int64_t excess =
        std::accumulate(load.begin(), load.end(), -tokens * target_);
    float& strength = strength_->mutable_values()[0];
    if (excess == 0 || strength == 0) return;
    strength = std::clamp(excess > 0 ? strength * growth_ : strength / growth_,
                          kWeakest, kStrongest);
  }

 private:
  // Bounds from which the strength can come back in a few hundred steps.
  static constexpr float kWeakest = 1e-12F;
  static constexpr float kStrongest = 1e4F;

  int64_t target_;
  float growth_;
  HostParameter* strength_;
};

MOE_REGISTER_ROUTER(Relu, "relu",
                    "every expert with a positive logit; training steers the "
                    "mean number to top_k");

}  // namespace
}  // namespace moe

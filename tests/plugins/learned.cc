// A router that uses every part of the interface, and is correct unless the
// option `flaw` names a mistake for it to make.

#include <cmath>
#include <cstdint>
#include <span>
#include <string>

#include "moe/plugin/router.h"

namespace moe {
namespace {

// logit_e = (V x)_e + gain * x_0 * e. A token is kept off its predecessor's
// first expert, and its weights are tanh(logit). The loss is on gain and V x.
class Learned final : public WeighingRouter, public Scorer, public Observer {
 public:
  explicit Learned(Setup& setup)
      : Observer(1),
        flaw_(setup.options.String("flaw", "none", "the mistake to make")),
        gain_(setup.AddParameter("gain", {1}, 0.1F)),
        seen_(setup.AddBuffer("seen", {1})) {
    setup.AddProjection("weight", setup.experts);
    if (flaw_ == "idle_parameter") setup.AddParameter("idle", {1}, 0);
    traits_.reads_input = traits_.has_loss = true;
    traits_.alters_gradient = flaw_.ends_with("estimate");
    traits_.state_size = 1;
  }

  void Logits(Context& /*context*/, const RouterInput& input,
              Tensor logits) const override {
    for (int64_t t = 0; t < input.tokens(); ++t) {
      for (int64_t e = 0; e < input.experts(); ++e) {
        logits.Row(t)[e] =
            input.projections[0].Row(t)[e] + gain() * input.x.Row(t)[0] * e;
      }
    }
  }

  void LogitsBackward(Context& /*context*/, const RouterInput& input,
                      const RouterGradients& grad) const override {
    for (int64_t t = 0; t < input.tokens(); ++t) {
      for (int64_t e = 0; e < input.experts(); ++e) {
        const float g = grad.logits.Row(t)[e];
        grad.projections[0].Row(t)[e] += g;
        grad.Of(*gain_)[0] +=
            g * input.x.Row(t)[0] * (flaw_ == "wrong_gain" ? 1 : e);
        if (flaw_ != "forgets_input") grad.x.Row(t)[0] += g * gain() * e;
      }
    }
  }

  absl::Status Select(Context& context, const RouterInput& input,
                      Selection& selection) const override {
    if (flaw_ == "writes_buffer") seen_->mutable_values()[0] += 1;
    if (flaw_ == "counts_for_update") hidden_count_ += input.tokens();
    const auto row = context.scratch().Allocate<float>(input.experts());
    for (int64_t s = 0; s < input.sequences(); ++s) {
      float last = input.state.Row(s)[0];
      for (const int64_t t : input.TokensOf(s)) {
        std::ranges::copy(input.LogitsOf(t), row.begin());
        row[static_cast<int>(last)] -= 100;
        selection.AddTopK(t, row, input.top_k);
        last = selection.Of(t).front();
      }
      if (flaw_ != "drops_state") input.next_state.Row(s)[0] = last;
    }
    return absl::OkStatus();
  }

  void Weigh(Context& /*context*/, const RouterInput& input,
             const Routing& chosen, std::span<float> weights) const override {
    for (int64_t t = 0; t < input.tokens(); ++t) {
      for (const int64_t i : chosen.AssignmentsOf(t))
        weights[i] = std::tanh(input.LogitsOf(t)[chosen.experts[i]]);
    }
  }

  void WeighBackward(Context& /*context*/, const RouterInput& input,
                     const Routing& chosen, std::span<const float> grad_weights,
                     const RouterGradients& grad) const override {
    for (int64_t t = 0; t < input.tokens(); ++t) {
      for (const int64_t i : chosen.AssignmentsOf(t)) {
        const float tanh = std::tanh(input.LogitsOf(t)[chosen.experts[i]]);
        float slope = 1 - tanh * tanh;
        if (input.mode == Mode::kTraining && traits_.alters_gradient)
          slope = flaw_ == "flipped_estimate" ? -1 : 1;
        grad.logits.Row(t)[chosen.experts[i]] += grad_weights[i] * slope;
      }
    }
  }

  double Loss(Context& /*context*/, const RouterLossInput& input,
              Tensor /*grad_logits*/) const override {
    const double weight = 1e-6 / input.tokens;
    const double slope = flaw_ == "flipped_loss" ? -weight : weight;
    double loss = 0;
    for (int64_t t = 0; t < input.logits.rows; ++t) {
      const float first = input.batch->projections[0].Row(t)[0];
      loss += weight * gain() * first;
      if (input.grad == nullptr) continue;
      input.grad->Of(*gain_)[0] += slope * first;
      input.grad->projections[0].Row(t)[0] += slope * gain();
    }
    return loss;
  }

  void Observe(Context& /*context*/, const RouterInput& input,
               const Routing& /*chosen*/,
               std::span<double> sums) const override {
    sums[0] += input.tokens();
  }

  void Learn(std::span<const double> sums) override {
    seen_->mutable_values()[0] += sums[0] + hidden_count_;
  }

 private:
  float gain() const { return gain_->values()[0]; }

  std::string flaw_;
  const HostParameter* gain_;
  HostParameter* seen_;
  mutable int64_t hidden_count_ = 0;
};

MOE_REGISTER_ROUTER(Learned, "learned", "uses all of the interface");

}  // namespace
}  // namespace moe

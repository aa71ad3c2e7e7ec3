// A router and an expert that are correct, unless the option `flaw` names a
// mistake for them to make.

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <span>
#include <string>
#include <typeinfo>

#include "absl/strings/match.h"
#include "moe/base/status.h"
#include "moe/plugin/expert.h"
#include "moe/plugin/router.h"

namespace moe {
namespace {

// Top-K, with tanh(logit) as the weight.
class FlawedRouter final : public WeighingRouter {
 public:
  explicit FlawedRouter(Setup& setup)
      : flaw_(setup.options.String("flaw", "none", "the mistake to make")),
        mean_load_(setup.AddBuffer("mean_load", {1})) {
    gating_.normalize = false;
  }

  absl::Status Select(Context& context, const RouterInput& input,
                      Selection& selection) const override {
    const int64_t last = input.tokens() - 1;
    if (flaw_ == "bad_id") selection.Add(last, input.experts());
    if (flaw_ == "repeats") {
      for (int i = 0; i < 1000; ++i) selection.Add(last, 0);
    }
    const int64_t call = flaw_ == "counts_calls" ? calls_++ : 0;
    input.ForEachToken(context, [&](int64_t token, std::span<float> row) {
      const auto logits = input.LogitsOf(flaw_ == "peeks" ? last : token);
      if (flaw_ == "hides_nan" && std::isnan(logits[0])) return;
      std::ranges::copy(logits, row.begin());
      row[0] += unsaved_shift_ + call % 2;
      selection.AddTopK(token, row, input.top_k);
    });
    return absl::OkStatus();
  }

  void Weigh(Context& /*context*/, const RouterInput& input,
             const Routing& chosen, std::span<float> weights) const override {
    for (int64_t token = 0; token < input.tokens(); ++token) {
      for (const int64_t i : chosen.AssignmentsOf(token)) {
        weights[i] = std::tanh(input.LogitsOf(token)[chosen.experts[i]]);
        if (flaw_ == "spreads_nan") weights[i] += 0 * weights[i / 2];
      }
    }
  }

  void WeighBackward(Context& /*context*/, const RouterInput& input,
                     const Routing& chosen, std::span<const float> grad_weights,
                     const LogitGradients& grad) const override {
    for (int64_t token = 0; token < input.tokens(); ++token) {
      for (const int64_t i : chosen.AssignmentsOf(token)) {
        const float tanh = std::tanh(input.LogitsOf(token)[chosen.experts[i]]);
        const float slope = 1 - (flaw_ == "wrong_slope" ? tanh : tanh * tanh);
        grad.logits.Row(token)[chosen.experts[i]] += grad_weights[i] * slope;
      }
    }
  }

  void Update(std::span<const int64_t> load, int64_t tokens) override {
    if (flaw_ == "unsaved_state") unsaved_shift_ -= 0.1F;
    if (tokens == 0 && flaw_ != "divides_by_zero") return;
    mean_load_->mutable_values()[0] =
        1.0F * std::reduce(load.begin(), load.end()) / tokens;
  }

 private:
  std::string flaw_;
  HostParameter* mean_load_;
  float unsaved_shift_ = 0;
  mutable std::atomic<int64_t> calls_ = 0;
};

// Two matrices with a SiLU between them.
class FlawedExpert final : public Expert {
 public:
  explicit FlawedExpert(Setup& setup)
      : flaw_(setup.options.String("flaw", "none", "the mistake to make")),
        backend_(setup.backend),
        hidden_(setup.hidden),
        up_(setup.AddLinear("up", {setup.hidden, setup.d_model})),
        down_(setup.AddLinear("down", {setup.d_model, setup.hidden})) {}

  absl::Status Forward(Context& context, const Plan& plan, ConstTensor x,
                       Tensor y, SavedTensors* saved) const override {
    const Arena::Scope scope(context.scratch());
    const Tensor hidden = NewRows(context, plan);
    const Tensor pre =
        saved ? saved->Add(this, DType::kF32, plan.rows(), hidden_) : Tensor();
    MOE_RETURN_IF_ERROR(
        backend_.Project(context, plan, x, up_, kSilu, hidden, pre));
    // By its class: what else tells backends apart depends on the CPU.
    if (flaw_ == "assumes_a_backend" && plan.rows() > 0 &&
        absl::StrContains(typeid(backend_).name(), "Eigen")) {
      hidden.Row(0)[0] += 1;
    }
    return backend_.ProjectAndSum(context, plan, hidden, down_, y);
  }

  absl::Status Backward(Context& context, const Plan& plan, ConstTensor x,
                        const SavedTensors& saved, ConstTensor grad_y,
                        Tensor grad_x, std::span<float> grad_weights,
                        Gradients& gradients) const override {
    const Arena::Scope scope(context.scratch());
    const Tensor grad_pre = NewRows(context, plan);
    MOE_RETURN_IF_ERROR(backend_.ProjectAndSumBackward(
        context, plan, saved.Get(this), kSilu, false, down_, grad_y, grad_pre,
        grad_weights, gradients));
    if (flaw_ == "stops_half_way") return absl::OkStatus();
    return backend_.ProjectBackward(context, plan, x, up_, grad_pre, grad_x,
                                    gradients);
  }

 private:
  static constexpr Activation kSilu{Activation::Function::kSilu};

  Tensor NewRows(Context& context, const Plan& plan) const {
    return context.scratch().AllocateTensor(DType::kF32, plan.rows(), hidden_);
  }

  std::string flaw_;
  const Backend& backend_;
  int64_t hidden_;
  Linear up_;
  Linear down_;
};

MOE_REGISTER_ROUTER(FlawedRouter, "flawed", "makes a chosen mistake");
MOE_REGISTER_EXPERT(FlawedExpert, "flawed", "makes a chosen mistake");

}  // namespace
}  // namespace moe

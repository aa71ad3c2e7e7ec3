#include "tests/kit/gradient_checks.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "moe/base/status.h"
#include "tests/kit/trial.h"

namespace moe::kit {
namespace {

// The layer computes in f32, so the step is large and the tolerance wide. Few
// tokens make it unlikely that the step crosses a kink, as of a ReLU.
constexpr SlopeCheck kCheck{.step = 5e-5, .tolerance = 0.05, .slack = 0.05};
constexpr int64_t kFewTokens = 5;
constexpr std::string_view kInput = "the input";

using Judge = absl::FunctionRef<absl::Status(
    std::string_view name, std::span<const float> gradient, SlopeCheck::Loss)>;

std::vector<float> Moved(std::vector<float> values,
                         std::span<const float> direction, double step) {
  for (size_t i = 0; i < values.size(); ++i) values[i] += step * direction[i];
  return values;
}

// Calls `judge` for each parameter and for the input. The selection is
// replayed, since a step could cross one of its boundaries.
absl::Status JudgeEach(MoELayer& layer, Sample sample, Judge judge) {
  MOE_ASSIGN_OR_RETURN(const Outcome outcome, RunBothPasses(layer, sample));
  sample.replay = outcome.choices;
  absl::Status failure;
  const auto loss = [&](const Sample& input) -> double {
    const absl::StatusOr<Outcome> result = RunBothPasses(layer, input);
    failure.Update(result.status());
    if (!result.ok()) return NAN;
    return std::inner_product(result->y.begin(), result->y.end(),
                              input.grad_y.begin(), result->router_loss);
  };
  for (const auto& [name, gradient] : outcome.gradients) {
    const std::vector<float> values =
        (*layer.parameters().Find(name))->ToFloats();
    failure.Update(judge(name, gradient, [&](auto direction, double step) {
      failure.Update(SetParameter(layer, name, Moved(values, direction, step)));
      return loss(sample);
    }));
    failure.Update(SetParameter(layer, name, values));
  }
  failure.Update(
      judge(kInput, outcome.grad_x, [&](auto direction, double step) {
        Sample input = sample;
        input.x = Moved(sample.x, direction, step);
        return loss(input);
      }));
  return failure;
}

// Along an estimate of its gradient, the loss may be flat, but must not fall.
absl::Status PointsUphill(std::string_view name,
                          std::span<const float> estimate,
                          SlopeCheck::Loss loss_at) {
  const double squares = std::inner_product(estimate.begin(), estimate.end(),
                                            estimate.begin(), 0.0);
  if (squares == 0) return absl::OkStatus();
  // The direction is then as long as a normal one.
  const double stretch = std::sqrt(estimate.size() / squares);
  const double step = kCheck.step * stretch;
  const double ahead = loss_at(estimate, step);
  const double measured =
      (ahead - loss_at(estimate, -step)) / (2 * kCheck.step);
  const double claimed = squares * stretch;
  if (measured >= -kCheck.tolerance * claimed - kCheck.slack)
    return absl::OkStatus();
  return Invalid("the gradient of ", name, " has the wrong sign: it gives a ",
                 "slope of ", claimed, ", but finite differences give ",
                 measured);
}

}  // namespace

absl::Status TrueGradients(MoELayer& layer, Mode mode) {
  const bool estimates =
      mode == Mode::kTraining && layer.router().traits().alters_gradient;
  MOE_RETURN_IF_ERROR(JudgeEach(
      layer, Sample::For(layer, mode, kFewTokens),
      [&](std::string_view name, auto gradient, SlopeCheck::Loss loss_at) {
        return estimates && (name == kInput || name.starts_with("router."))
                   ? absl::OkStatus()
                   : kCheck.Run(name, gradient, loss_at);
      }));
  if (!estimates) return absl::OkStatus();
  // An estimate is right only on average.
  return JudgeEach(layer, Sample::For(layer, mode, 8 * kFewTokens),
                   PointsUphill);
}

absl::Status TrueLossGradients(MoELayer& layer, Mode mode) {
  if (mode != Mode::kTraining || !layer.router().traits().has_loss)
    return absl::OkStatus();
  Sample sample = Sample::For(layer, mode, kFewTokens);
  std::ranges::fill(sample.grad_y, 0.0F);
  MOE_ASSIGN_OR_RETURN(const Outcome outcome, RunBothPasses(layer, sample));
  SlopeCheck check = kCheck;
  check.slack = 0.02 * std::abs(outcome.router_loss);
  return Within(
      "for the router's own loss",
      JudgeEach(layer, sample,
                [&](std::string_view name, auto gradient, auto loss_at) {
                  return check.Run(name, gradient, loss_at);
                }));
}

}  // namespace moe::kit

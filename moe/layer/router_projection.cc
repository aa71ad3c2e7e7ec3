#include "moe/layer/router_projection.h"

#include <cmath>
#include <cstdint>

#include "moe/base/status.h"
#include "moe/device/rows.h"
#include "moe/device/transfer.h"

namespace moe {

RouterProjection::RouterProjection(const RouterStageSetup& setup,
                                   const Router::Setup::Projection& spec)
    : backend_(setup.backend) {
  Options& options = setup.options;
  const float root = std::sqrt(static_cast<float>(setup.d_model));
  linear_.weight = setup.parameters.Add(
      backend_.NewMatrix({.name = setup.prefix + "." + spec.name,
                          .shape = {spec.rows, setup.d_model},
                          .initial_deviation = spec.deviation / root}));
  if (spec.name != kMain) return;
  if (options.Bool("linear_bias", false, "add a learned bias to the logits")) {
    linear_.bias = setup.parameters.AddHost(
        {.name = setup.prefix + ".linear_bias", .shape = {spec.rows}});
  }
  cap_ = options.Float("logit_cap", 0, "c in c * tanh(logit / c); 0 for none",
                       {.min = 0});
  if (options.Bool("input_norm", false,
                   "route on rmsnorm(x) * learned scale / sqrt(d_model)")) {
    input_scale_ =
        setup.parameters.AddHost({.name = setup.prefix + ".input_scale",
                                  .shape = {setup.d_model},
                                  .initial_mean = root});
  }
  norm_epsilon_ = options.Float("input_norm_epsilon", 1e-6,
                                "added to the mean square", {.min = 0});
}

absl::Status RouterProjection::Forward(Context& context, ConstTensor x,
                                       Tensor logits) const {
  const Arena::Scope scope(context.scratch());
  const Plan dense = Plan::Dense(x.rows, context.scratch());
  MOE_RETURN_IF_ERROR(backend_.Project(context, dense, Normalize(context, x),
                                       linear_, {}, logits, {}));
  if (cap_ != 0) KernelsOf(context)->Cap(context, cap_, logits);
  return absl::OkStatus();
}

absl::Status RouterProjection::Backward(Context& context, ConstTensor x,
                                        ConstTensor logits, Tensor grad_logits,
                                        Tensor grad_x,
                                        Gradients& gradients) const {
  if (cap_ != 0)
    KernelsOf(context)->CapBackward(context, cap_, logits, grad_logits);
  const Arena::Scope scope(context.scratch());
  const Plan dense = Plan::Dense(x.rows, context.scratch());
  if (input_scale_ == nullptr) {
    return backend_.ProjectBackward(context, dense, x, linear_, grad_logits,
                                    grad_x, gradients);
  }
  const Tensor grad_normalized = ScratchZeros(context, x.rows, x.cols);
  MOE_RETURN_IF_ERROR(
      backend_.ProjectBackward(context, dense, Normalize(context, x), linear_,
                               grad_logits, grad_normalized, gradients));
  KernelsOf(context)->NormalizeBackward(context, NormOn(context), x,
                                        grad_normalized, grad_x);
  if (gradients.Tracks(input_scale_)) {
    SumGroups(context, dense, grad_normalized,
              {gradients.Of(*input_scale_, context).data(), 1, x.cols});
  }
  return absl::OkStatus();
}

bool RouterProjection::HasTrackedParameter(const Gradients& gradients) const {
  return gradients.Tracks(linear_.weight) || gradients.Tracks(linear_.bias) ||
         gradients.Tracks(input_scale_);
}

ConstTensor RouterProjection::Normalize(Context& context, ConstTensor x) const {
  if (input_scale_ == nullptr) return x;
  const Tensor normalized =
      context.scratch().AllocateTensor(DType::kF32, x.rows, x.cols);
  KernelsOf(context)->Normalize(context, NormOn(context), x, normalized);
  return normalized;
}

InputNorm RouterProjection::NormOn(const Context& context) const {
  return {input_scale_->values(context), norm_epsilon_};
}

}  // namespace moe

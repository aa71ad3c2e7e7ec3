#include "experts/feed_forward.h"

#include <cstddef>
#include <span>
#include <string>

#include "moe/base/status.h"

namespace moe {

FeedForward::FeedForward(Setup& setup, bool gated,
                         Activation::Function default_function)
    : backend_(setup.backend) {
  // In the order of Activation::Function.
  const std::string names[] = {"identity", "silu", "gelu_tanh", "relu",
                               "relu2"};
  activation_.function = static_cast<Activation::Function>(setup.options.Index(
      "activation", names, static_cast<size_t>(default_function),
      "nonlinearity"));
  activation_.silu_slope =
      setup.options.Float("silu_slope", 1, "a in z * sigmoid(a * z)");
  const bool bias =
      setup.options.Bool("bias", false, "give both matrices a bias");
  up_ = setup.AddLinear(gated ? "gate_up" : "up", {.outputs = setup.hidden,
                                                   .inputs = setup.d_model,
                                                   .gated = gated,
                                                   .bias = bias});
  down_ = setup.AddLinear(
      "down", {.outputs = setup.d_model, .inputs = setup.hidden, .bias = bias});
}

DType FeedForward::SumType() const {
  const DType type = backend_.SumType(up_.weight->spec().format);
  return type == backend_.SumType(down_.weight->spec().format) ? type
                                                               : DType::kF32;
}

absl::Status FeedForward::Forward(Context& context, const Plan& plan,
                                  ConstTensor x, Tensor y,
                                  SavedTensors* saved) const {
  const ParameterSpec& up = up_.weight->spec();
  const ParameterSpec& down = down_.weight->spec();
  const DType type = backend_.ActivationType(up.format);
  const Tensor pre = saved == nullptr
                         ? Tensor()
                         : saved->Add(this, type, plan.rows(),
                                      backend_.PreActivationWidth(up));
  const Arena::Scope scope(context.scratch());
  const Tensor hidden = context.scratch().AllocateTensor(
      backend_.ActivationType(down.format), plan.rows(), down.cols());
  MOE_RETURN_IF_ERROR(
      backend_.Project(context, plan, x, up_, activation_, hidden, pre));
  return backend_.ProjectAndSum(context, plan, hidden, down_, y);
}

absl::Status FeedForward::Backward(Context& context, const Plan& plan,
                                   ConstTensor x, const SavedTensors& saved,
                                   ConstTensor grad_y, Tensor grad_x,
                                   std::span<float> grad_weights,
                                   Gradients& gradients) const {
  const auto tracks = [&](const Linear& linear) {
    return gradients.Tracks(linear.weight) || gradients.Tracks(linear.bias);
  };
  if (!grad_x.present() && grad_weights.empty() && !tracks(up_) &&
      !tracks(down_))
    return absl::OkStatus();
  const ConstTensor pre = saved.Get(this);
  const Arena::Scope scope(context.scratch());
  const Tensor grad_pre =
      context.scratch().AllocateTensor(pre.type, pre.rows, pre.cols);
  MOE_RETURN_IF_ERROR(backend_.ProjectAndSumBackward(
      context, plan, pre, activation_, up_.weight->spec().gated, down_, grad_y,
      grad_pre, grad_weights, gradients));
  return backend_.ProjectBackward(context, plan, x, up_, grad_pre, grad_x,
                                  gradients);
}

}  // namespace moe

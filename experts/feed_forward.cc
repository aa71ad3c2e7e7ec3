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
  const char* up_name = gated ? "gate_up" : "up";
  LinearShape up = {setup.hidden, setup.d_model, gated, bias};
  LinearShape down = {setup.d_model, setup.hidden, false, bias};
  const AdapterOptions adapters = AdapterOptions::Read(setup.options);
  up_adapter_ = Adapter::Add(setup, up_name, up, adapters);
  down_adapter_ = Adapter::Add(setup, "down", down, adapters);
  up.frozen = down.frozen = up_adapter_ || down_adapter_;
  up_ = setup.AddLinear(up_name, up);
  down_ = setup.AddLinear("down", down);
}

DType FeedForward::SumType() const {
  const DType type = backend_.SumType(up_.weight->spec().format);
  const bool alike = type == backend_.SumType(down_.weight->spec().format) &&
                     (!up_adapter_ || type == up_adapter_->SumType()) &&
                     (!down_adapter_ || type == down_adapter_->SumType());
  return alike ? type : DType::kF32;
}

absl::Status FeedForward::Forward(Context& context, const Plan& plan,
                                  ConstTensor x, Tensor y,
                                  SavedTensors* saved) const {
  const ParameterSpec& down = down_.weight->spec();
  const Tensor pre =
      saved == nullptr
          ? Tensor()
          : saved->Add(this, backend_.ActivationType(up_.weight->spec().format),
                       plan.rows(),
                       backend_.PreActivationWidth(up_.weight->spec()));
  const Arena::Scope scope(context.scratch());
  const DType type = backend_.ActivationType(down.format);
  const Tensor hidden =
      saved != nullptr && down_adapter_
          ? saved->Add(&down_, type, plan.rows(), down.cols())
          : context.scratch().AllocateTensor(type, plan.rows(), down.cols());
  Linear up = up_;
  if (up_adapter_) {
    MOE_ASSIGN_OR_RETURN(up.addend,
                         up_adapter_->Project(context, plan, x, saved));
  }
  MOE_RETURN_IF_ERROR(
      backend_.Project(context, plan, x, up, activation_, hidden, pre));
  MOE_RETURN_IF_ERROR(backend_.ProjectAndSum(context, plan, hidden, down_, y));
  if (!down_adapter_) return absl::OkStatus();
  return down_adapter_->ProjectAndSum(context, plan, hidden, y, saved);
}

absl::Status FeedForward::Backward(Context& context, const Plan& plan,
                                   ConstTensor x, const SavedTensors& saved,
                                   ConstTensor grad_y, Tensor grad_x,
                                   std::span<float> grad_weights,
                                   Gradients& gradients) const {
  const auto tracks = [&](const Linear& linear,
                          const std::optional<Adapter>& adapter) {
    return gradients.Tracks(linear.weight) || gradients.Tracks(linear.bias) ||
           (adapter && adapter->IsTracked(gradients));
  };
  if (!grad_x.present() && grad_weights.empty() && !tracks(up_, up_adapter_) &&
      !tracks(down_, down_adapter_))
    return absl::OkStatus();
  const ConstTensor pre = saved.Get(this);
  const Arena::Scope scope(context.scratch());
  const Tensor grad_pre =
      context.scratch().AllocateTensor(pre.type, pre.rows, pre.cols);
  Linear down = down_;
  if (down_adapter_) {
    MOE_ASSIGN_OR_RETURN(down.addend, down_adapter_->ProjectAndSumBackward(
                                          context, plan, saved.Get(&down_),
                                          saved, grad_y, gradients));
  }
  MOE_RETURN_IF_ERROR(backend_.ProjectAndSumBackward(
      context, plan, pre, activation_, up_.weight->spec().gated, down, grad_y,
      grad_pre, grad_weights, gradients));
  if (up_adapter_) {
    MOE_RETURN_IF_ERROR(up_adapter_->ProjectBackward(
        context, plan, x, saved, grad_pre, grad_x, gradients));
  }
  return backend_.ProjectBackward(context, plan, x, up_, grad_pre, grad_x,
                                  gradients);
}

}  // namespace moe

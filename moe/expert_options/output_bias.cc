#include <cstdint>
#include <memory>
#include <span>
#include <utility>

#include "moe/base/status.h"
#include "moe/device/rows.h"
#include "moe/expert_options/wrappers.h"

namespace moe {
namespace {

class OutputBias final : public Expert {
 public:
  OutputBias(std::unique_ptr<Expert> inner, const Setup& setup)
      : inner_(std::move(inner)),
        bias_(setup.parameters.AddHost({.name = setup.prefix + ".output_bias",
                                        .shape = {setup.d_model}})) {}

  bool RunsOnDevices() const override { return inner_->RunsOnDevices(); }

  absl::Status Forward(Context& context, const Plan& plan, ConstTensor x,
                       Tensor y, SavedTensors* saved) const override {
    MOE_RETURN_IF_ERROR(inner_->Forward(context, plan, x, y, saved));
    const Arena::Scope scope(context.scratch());
    // With no stride, every row is the bias.
    const ConstTensor bias(bias_->values(context).data(), DType::kF32, y.rows,
                           y.cols, 0);
    SumRows(context, Plan::Dense(y.rows, context.scratch()), bias, By::kRow, y);
    return absl::OkStatus();
  }

  absl::Status Backward(Context& context, const Plan& plan, ConstTensor x,
                        const SavedTensors& saved, ConstTensor grad_y,
                        Tensor grad_x, std::span<float> grad_weights,
                        Gradients& gradients) const override {
    if (gradients.Tracks(bias_)) {
      const Arena::Scope scope(context.scratch());
      SumGroups(context, Plan::Dense(x.rows, context.scratch()), grad_y,
                {gradients.Of(*bias_, context).data(), 1, x.cols});
    }
    return inner_->Backward(context, plan, x, saved, grad_y, grad_x,
                            grad_weights, gradients);
  }

 private:
  std::unique_ptr<Expert> inner_;
  const HostParameter* bias_;
};

}  // namespace

std::unique_ptr<Expert> WithOutputBias(std::unique_ptr<Expert> inner,
                                       const Expert::Setup& setup) {
  return std::make_unique<OutputBias>(std::move(inner), setup);
}

}  // namespace moe

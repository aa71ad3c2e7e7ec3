#include <memory>
#include <span>
#include <utility>

#include "moe/base/status.h"
#include "moe/device/rows.h"
#include "moe/device/transfer.h"
#include "moe/expert_options/wrappers.h"

namespace moe {
namespace {

// The inner experts see each assignment as a token of its own, with weight 1.
class WeightedInput final : public Expert {
 public:
  explicit WeightedInput(std::unique_ptr<Expert> inner)
      : inner_(std::move(inner)) {}

  bool RunsOnDevices() const override { return inner_->RunsOnDevices(); }

  absl::Status Forward(Context& context, const Plan& plan, ConstTensor x,
                       Tensor y, SavedTensors* saved) const override {
    const Arena::Scope scope(context.scratch());
    const Tensor outputs = ScratchZeros(context, plan.rows(), x.cols);
    MOE_RETURN_IF_ERROR(
        inner_->Forward(context, plan.RowsAsTokens(context.scratch()),
                        Gather(context, plan, x), outputs, saved));
    SumRows(context, plan.Unweighted(), outputs, By::kRow, y);
    return absl::OkStatus();
  }

  absl::Status Backward(Context& context, const Plan& plan, ConstTensor x,
                        const SavedTensors& saved, ConstTensor grad_y,
                        Tensor grad_x, std::span<float> grad_weights,
                        Gradients& gradients) const override {
    const Arena::Scope scope(context.scratch());
    const bool to_input = grad_x.present() || !grad_weights.empty();
    const Tensor grad_inputs =
        to_input ? ScratchZeros(context, plan.rows(), x.cols) : Tensor();
    MOE_RETURN_IF_ERROR(inner_->Backward(
        context, plan.RowsAsTokens(context.scratch()), Gather(context, plan, x),
        saved, Gather(context, plan.Unweighted(), grad_y), grad_inputs, {},
        gradients));
    DotRows(context, plan, x, grad_inputs, By::kRow, grad_weights);
    if (grad_x.present()) SumRows(context, plan, grad_inputs, By::kRow, grad_x);
    return absl::OkStatus();
  }

 private:
  static Tensor Gather(Context& context, const Plan& plan, ConstTensor from) {
    const Tensor rows =
        context.scratch().AllocateTensor(DType::kF32, plan.rows(), from.cols);
    GatherRows(context, plan, from, rows);
    return rows;
  }

  std::unique_ptr<Expert> inner_;
};

}  // namespace

std::unique_ptr<Expert> WithWeightedInput(std::unique_ptr<Expert> inner) {
  return std::make_unique<WeightedInput>(std::move(inner));
}

}  // namespace moe

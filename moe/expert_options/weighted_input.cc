#include <cstdint>
#include <memory>
#include <numeric>
#include <span>
#include <utility>

#include "moe/base/status.h"
#include "moe/expert_options/rows.h"
#include "moe/expert_options/wrappers.h"

namespace moe {
namespace {

// The inner experts see each assignment as a token of its own, with weight 1.
class WeightedInput final : public Expert {
 public:
  explicit WeightedInput(std::unique_ptr<Expert> inner)
      : inner_(std::move(inner)) {}

  absl::Status Forward(Context& context, const Plan& plan, ConstTensor x,
                       Tensor y, SavedTensors* saved) const override {
    const Arena::Scope scope(context.scratch());
    const Tensor outputs = ScratchZeros(context, plan.rows(), x.cols);
    MOE_RETURN_IF_ERROR(inner_->Forward(context, Separated(context, plan),
                                        Gather(context, plan, x, plan.weights),
                                        outputs, saved));
    AddRows(context, plan.rows(), {outputs}, {}, {y, plan.tokens});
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
        context, Separated(context, plan),
        Gather(context, plan, x, plan.weights), saved,
        Gather(context, plan, grad_y, {}), grad_inputs, {}, gradients));
    DotRows(context, {x, plan.tokens}, {grad_inputs}, grad_weights);
    if (grad_x.present()) {
      AddRows(context, plan.rows(), {grad_inputs}, plan.weights,
              {grad_x, plan.tokens});
    }
    return absl::OkStatus();
  }

 private:
  static Plan Separated(Context& context, const Plan& plan) {
    const auto tokens = context.scratch().Allocate<int32_t>(plan.rows());
    std::iota(tokens.begin(), tokens.end(), 0);
    return {.offsets = plan.offsets, .tokens = tokens};
  }

  static Tensor Gather(Context& context, const Plan& plan, ConstTensor from,
                       std::span<const float> weights) {
    const Tensor rows = ScratchZeros(context, plan.rows(), from.cols);
    AddRows(context, plan.rows(), {from, plan.tokens}, weights, {rows});
    return rows;
  }

  std::unique_ptr<Expert> inner_;
};

}  // namespace

std::unique_ptr<Expert> WithWeightedInput(std::unique_ptr<Expert> inner) {
  return std::make_unique<WeightedInput>(std::move(inner));
}

}  // namespace moe

#include <cstdint>
#include <memory>
#include <span>
#include <utility>

#include "moe/base/status.h"
#include "moe/expert_options/rows.h"
#include "moe/expert_options/wrappers.h"

namespace moe {
namespace {

// Every one of `rows` rows is the same memory.
Tensor Repeated(float* row, int64_t rows, int64_t cols) {
  return {row, DType::kF32, rows, cols, 0};
}

class OutputBias final : public Expert {
 public:
  OutputBias(std::unique_ptr<Expert> inner, const Setup& setup)
      : inner_(std::move(inner)),
        bias_(setup.parameters.AddHost({.name = setup.prefix + ".output_bias",
                                        .shape = {setup.d_model}})) {}

  absl::Status Forward(Context& context, const Plan& plan, ConstTensor x,
                       Tensor y, SavedTensors* saved) const override {
    MOE_RETURN_IF_ERROR(inner_->Forward(context, plan, x, y, saved));
    AddRows(context, y.rows,
            {Repeated(bias_->mutable_values().data(), y.rows, y.cols)}, {},
            {y});
    return absl::OkStatus();
  }

  absl::Status Backward(Context& context, const Plan& plan, ConstTensor x,
                        const SavedTensors& saved, ConstTensor grad_y,
                        Tensor grad_x, std::span<float> grad_weights,
                        Gradients& gradients) const override {
    if (gradients.Tracks(bias_)) {
      AddRows(context, x.rows, {grad_y}, {},
              {Repeated(gradients.Of(*bias_).data(), x.rows, x.cols)});
    }
    return inner_->Backward(context, plan, x, saved, grad_y, grad_x,
                            grad_weights, gradients);
  }

 private:
  std::unique_ptr<Expert> inner_;
  HostParameter* bias_;
};

}  // namespace

std::unique_ptr<Expert> WithOutputBias(std::unique_ptr<Expert> inner,
                                       const Expert::Setup& setup) {
  return std::make_unique<OutputBias>(std::move(inner), setup);
}

}  // namespace moe

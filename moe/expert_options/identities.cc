#include <cstdint>
#include <memory>
#include <span>
#include <utility>

#include "moe/base/status.h"
#include "moe/device/rows.h"
#include "moe/expert_options/wrappers.h"

namespace moe {
namespace {

class Identities final : public Expert {
 public:
  Identities(std::unique_ptr<Expert> inner, int64_t count)
      : inner_(std::move(inner)), count_(count) {}

  bool RunsOnDevices() const override { return inner_->RunsOnDevices(); }

  absl::Status Forward(Context& context, const Plan& plan, ConstTensor x,
                       Tensor y, SavedTensors* saved) const override {
    MOE_RETURN_IF_ERROR(
        inner_->Forward(context, plan.Groups(0, count_), x, y, saved));
    SumRows(context, IdentityPart(plan), x, By::kToken, y);
    return absl::OkStatus();
  }

  absl::Status Backward(Context& context, const Plan& plan, ConstTensor x,
                        const SavedTensors& saved, ConstTensor grad_y,
                        Tensor grad_x, std::span<float> grad_weights,
                        Gradients& gradients) const override {
    const Plan real = plan.Groups(0, count_);
    const int64_t split = grad_weights.empty() ? 0 : real.rows();
    MOE_RETURN_IF_ERROR(inner_->Backward(context, real, x, saved, grad_y,
                                         grad_x, grad_weights.first(split),
                                         gradients));
    const Plan identities = IdentityPart(plan);
    DotRows(context, identities, x, grad_y, By::kToken, grad_weights);
    if (grad_x.present())
      SumRows(context, identities, grad_y, By::kToken, grad_x);
    return absl::OkStatus();
  }

 private:
  Plan IdentityPart(const Plan& plan) const {
    return plan.Groups(count_, plan.groups() - count_);
  }

  std::unique_ptr<Expert> inner_;
  int64_t count_;
};

}  // namespace

std::unique_ptr<Expert> WithIdentities(std::unique_ptr<Expert> inner,
                                       int64_t count) {
  return std::make_unique<Identities>(std::move(inner), count);
}

}  // namespace moe

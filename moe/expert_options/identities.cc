#include <cstdint>
#include <memory>
#include <span>
#include <utility>

#include "moe/base/status.h"
#include "moe/expert_options/rows.h"
#include "moe/expert_options/wrappers.h"

namespace moe {
namespace {

class Identities final : public Expert {
 public:
  Identities(std::unique_ptr<Expert> inner, int64_t count)
      : inner_(std::move(inner)), count_(count) {}

  absl::Status Forward(Context& context, const Plan& plan, ConstTensor x,
                       Tensor y, SavedTensors* saved) const override {
    const Plan real = RealPart(plan);
    MOE_RETURN_IF_ERROR(inner_->Forward(context, real, x, y, saved));
    PassThrough(context, plan, real.rows(), x, y);
    return absl::OkStatus();
  }

  absl::Status Backward(Context& context, const Plan& plan, ConstTensor x,
                        const SavedTensors& saved, ConstTensor grad_y,
                        Tensor grad_x, std::span<float> grad_weights,
                        Gradients& gradients) const override {
    const Plan real = RealPart(plan);
    const int64_t split = grad_weights.empty() ? 0 : real.rows();
    MOE_RETURN_IF_ERROR(inner_->Backward(context, real, x, saved, grad_y,
                                         grad_x, grad_weights.first(split),
                                         gradients));
    const std::span<const int32_t> tokens = plan.tokens.subspan(real.rows());
    DotRows(context, {x, tokens}, {grad_y, tokens},
            grad_weights.subspan(split));
    if (grad_x.present())
      PassThrough(context, plan, real.rows(), grad_y, grad_x);
    return absl::OkStatus();
  }

 private:
  Plan RealPart(const Plan& plan) const {
    const int64_t rows = plan.offsets[count_];
    return {plan.offsets.first(count_ + 1), plan.tokens.first(rows),
            plan.weights.first(rows)};
  }

  static void PassThrough(Context& context, const Plan& plan, int64_t first_row,
                          ConstTensor from, Tensor to) {
    const std::span<const int32_t> tokens = plan.tokens.subspan(first_row);
    AddRows(context, std::ssize(tokens), {from, tokens},
            plan.weights.subspan(first_row), {to, tokens});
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

#include <cstdint>
#include <memory>
#include <span>
#include <utility>

#include "moe/base/status.h"
#include "moe/device/transfer.h"
#include "moe/expert_options/wrappers.h"

namespace moe {
namespace {

class Latent final : public Expert {
 public:
  Latent(std::unique_ptr<Expert> inner, const Setup& setup, int64_t width)
      : inner_(std::move(inner)),
        backend_(setup.backend),
        width_(width),
        down_(setup.AddLinear("latent_down", {width, setup.d_model})),
        up_(setup.AddLinear("latent_up", {setup.d_model, width})) {}

  bool RunsOnDevices() const override { return inner_->RunsOnDevices(); }

  absl::Status Forward(Context& context, const Plan& plan, ConstTensor x,
                       Tensor y, SavedTensors* saved) const override {
    const Arena::Scope scope(context.scratch());
    const auto zeros = [&](const Linear* key) {
      return saved == nullptr
                 ? ScratchZeros(context, x.rows, width_)
                 : FillWithZeros(context,
                                 saved->Add(key, DType::kF32, x.rows, width_));
    };
    const Plan all = Plan::Dense(x.rows, context.scratch());
    const Tensor inputs = zeros(&down_);
    const Tensor sums = zeros(&up_);
    MOE_RETURN_IF_ERROR(backend_.ProjectAndSum(context, all, x, down_, inputs));
    MOE_RETURN_IF_ERROR(inner_->Forward(context, plan, inputs, sums, saved));
    return backend_.ProjectAndSum(context, all, sums, up_, y);
  }

  absl::Status Backward(Context& context, const Plan& plan, ConstTensor x,
                        const SavedTensors& saved, ConstTensor grad_y,
                        Tensor grad_x, std::span<float> grad_weights,
                        Gradients& gradients) const override {
    const Arena::Scope scope(context.scratch());
    const Plan all = Plan::Dense(x.rows, context.scratch());
    const Tensor grad_sums = ScratchZeros(context, x.rows, width_);
    MOE_RETURN_IF_ERROR(backend_.ProjectBackward(
        context, all, saved.Get(&up_), up_, grad_y, grad_sums, gradients));
    const bool further = grad_x.present() || gradients.Tracks(down_.weight);
    const Tensor grad_inputs =
        further ? ScratchZeros(context, x.rows, width_) : Tensor();
    MOE_RETURN_IF_ERROR(inner_->Backward(context, plan, saved.Get(&down_),
                                         saved, grad_sums, grad_inputs,
                                         grad_weights, gradients));
    if (!further) return absl::OkStatus();
    return backend_.ProjectBackward(context, all, x, down_, grad_inputs, grad_x,
                                    gradients);
  }

 private:
  std::unique_ptr<Expert> inner_;
  const Backend& backend_;
  int64_t width_;
  Linear down_;
  Linear up_;
};

}  // namespace

std::unique_ptr<Expert> WithLatent(std::unique_ptr<Expert> inner,
                                   Expert::Setup setup, int64_t latent) {
  setup.count = 1;
  setup.routed = false;
  if (setup.weights.quantized()) setup.weights = {};
  return std::make_unique<Latent>(std::move(inner), setup, latent);
}

}  // namespace moe

// An expert of two matrices with an activation between them, gated or plain.

#ifndef EXPERTS_FEED_FORWARD_H_
#define EXPERTS_FEED_FORWARD_H_

#include <optional>
#include <span>

#include "experts/adapter.h"
#include "moe/plugin/expert.h"

namespace moe {

class FeedForward : public Expert {
 public:
  bool RunsOnDevices() const final { return true; }
  DType SumType() const final;

  absl::Status Forward(Context& context, const Plan& plan, ConstTensor x,
                       Tensor y, SavedTensors* saved) const final;

  absl::Status Backward(Context& context, const Plan& plan, ConstTensor x,
                        const SavedTensors& saved, ConstTensor grad_y,
                        Tensor grad_x, std::span<float> grad_weights,
                        Gradients& gradients) const final;

 protected:
  // Reads the options `activation`, `silu_slope`, `bias` and the adapters'.
  FeedForward(Setup& setup, bool gated, Activation::Function default_function);

  Activation activation_;

 private:
  const Backend& backend_;
  Linear up_;
  Linear down_;
  std::optional<Adapter> up_adapter_;
  std::optional<Adapter> down_adapter_;
};

}  // namespace moe

#endif  // EXPERTS_FEED_FORWARD_H_

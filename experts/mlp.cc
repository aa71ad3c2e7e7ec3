// down(relu(up(x))), or another activation.

#include "experts/feed_forward.h"

namespace moe {
namespace {

class Mlp final : public FeedForward {
 public:
  explicit Mlp(Setup& setup)
      : FeedForward(setup, /*gated=*/false, Activation::Function::kRelu) {}
};

MOE_REGISTER_EXPERT(Mlp, "mlp", "down(activation(up(x)))");

}  // namespace
}  // namespace moe

// down(silu(gate(x)) * up(x)), and its relatives: other activations, limits.

#include <string_view>

#include "experts/feed_forward.h"

namespace moe {
namespace {

float ReadLimit(Options& options, std::string_view key, std::string_view help) {
  const float limit = options.Float(key, 0, help, {.min = 0});
  return limit == 0 ? Activation::kNoLimit : limit;
}

class SwiGlu final : public FeedForward {
 public:
  explicit SwiGlu(Setup& setup)
      : FeedForward(setup, /*gated=*/true, Activation::Function::kSilu) {
    Options& options = setup.options;
    activation_.gate_limit =
        ReadLimit(options, "gate_limit", "largest gate; 0 for none");
    activation_.activated_limit = ReadLimit(
        options, "activated_limit", "largest activated gate; 0 for none");
    activation_.up_limit =
        ReadLimit(options, "up_limit", "largest size of up; 0 for none");
    activation_.up_offset =
        options.Float("up_offset", 0, "added to up, after its limit");
  }
};

MOE_REGISTER_EXPERT(SwiGlu, "swiglu", "down(activation(gate(x)) * up(x))");

}  // namespace
}  // namespace moe

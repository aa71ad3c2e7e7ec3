// X-MoE (Chi et al., 2022): a logit is the cosine between a projection of the
// input and an expert's embedding, over a learned temperature.

#include <cmath>

#include "moe/plugin/router.h"
#include "moe/simd/cosine.h"

namespace moe {
namespace {

class XMoE final : public Router, public Scorer {
 public:
  explicit XMoE(Setup& setup)
      : width_(setup.options.Int("dimensions", setup.experts,
                                 "of the projection", {1, 1 << 16})),
        keys_(setup.AddParameter("embeddings", {setup.experts, width_}, 0, 1)),
        log_tau_(setup.AddParameter("log_temperature", {1}, std::log(0.3F))) {
    setup.AddProjection("weight", width_);
  }

  void Logits(Context& context, const RouterInput& input,
              Tensor logits) const override {
    const float tau = std::exp(log_tau_->values()[0]);
    const ConstTensor keys(keys_->values().data(), input.experts(), width_);
    input.ForEachToken(context, [&](int64_t t, std::span<float>) {
      const std::span query = RowOf(input.projections[0], t);
      for (int64_t e = 0; e < input.experts(); ++e)
        logits.Row(t)[e] = Cosine(query, RowOf(keys, e)) / tau;
    });
  }

  void LogitsBackward(Context& /*context*/, const RouterInput& input,
                      const RouterGradients& grad) const override {
    const float tau = std::exp(log_tau_->values()[0]);
    const ConstTensor keys(keys_->values().data(), input.experts(), width_);
    const Tensor grad_keys(grad.Of(*keys_).data(), input.experts(), width_);
    for (int64_t t = 0; t < input.tokens(); ++t) {
      const std::span query = RowOf(input.projections[0], t);
      for (int64_t e = 0; e < input.experts(); ++e) {
        const float g = grad.logits.Row(t)[e];
        grad.Of(*log_tau_)[0] -= g * input.LogitsOf(t)[e];
        const std::span key = RowOf(keys, e);
        CosineBackward(query, key, g / tau, RowOf(grad.projections[0], t));
        CosineBackward(key, query, g / tau, RowOf(grad_keys, e));
      }
    }
  }

 private:
  int64_t width_;
  const HostParameter *keys_, *log_tau_;
};

MOE_REGISTER_ROUTER(XMoE, "cosine", "top-K of cosines to learned embeddings");

}  // namespace
}  // namespace moe

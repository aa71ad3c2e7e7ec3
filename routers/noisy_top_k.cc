// Top-K of logits with learned noise (Shazeer et al., "Outrageously Large
// Neural Networks"): h = W x + N(0, 1) * softplus(W_noise x), and the weights
// are the softmax of the K largest h. W_noise is router.extra_weight. There is
// no noise at inference.

#include <cstdint>
#include <span>

#include "moe/math/scalar.h"
#include "moe/plugin/router.h"
#include "moe/routing/gate_formulas.h"
#include "moe/simd/rows.h"
#include "moe/simd/scores.h"

namespace moe {
namespace {

float Noise(const RouterInput& input, int64_t token, int32_t expert) {
  return input.key.Split(token).Normal(expert);
}

float NoisyLogit(const RouterInput& input, int64_t token, int32_t expert) {
  const float logit = input.LogitsOf(token)[expert];
  if (input.mode == Mode::kInference) return logit;
  const float spread = input.extra_logits.Row(token)[expert];
  return logit + Noise(input, token, expert) * gate_formulas::Softplus(spread);
}

// Fills the start of `row` with the weights of a token's experts.
std::span<float> Shares(const RouterInput& input, int64_t token,
                        std::span<const int32_t> experts,
                        std::span<float> row) {
  const std::span<float> shares = row.first(experts.size());
  for (size_t k = 0; k < experts.size(); ++k) {
    shares[k] = NoisyLogit(input, token, experts[k]);
  }
  Softmax(shares, shares);
  return shares;
}

class NoisyTopK final : public WeighingRouter {
 public:
  explicit NoisyTopK(Setup& setup) { traits_.extra_logits = setup.experts; }

  absl::Status Select(Context& context, const RouterInput& input,
                      Selection& selection) const override {
    input.ForEachToken(context, [&](int64_t token, std::span<float> row) {
      for (int32_t expert = 0; expert < input.experts(); ++expert) {
        row[expert] = NoisyLogit(input, token, expert);
      }
      selection.AddTopK(token, row, input.top_k);
    });
    return absl::OkStatus();
  }

  void Weigh(Context& context, const RouterInput& input, const Routing& chosen,
             std::span<float> weights) const override {
    input.ForEachToken(context, [&](int64_t token, std::span<float>) {
      Shares(input, token, chosen.ExpertsOf(token),
             weights.subspan(chosen.offsets[token]));
    });
  }

  void WeighBackward(Context& context, const RouterInput& input,
                     const Routing& chosen, std::span<const float> grad_weights,
                     const LogitGradients& grad) const override {
    input.ForEachToken(context, [&](int64_t token, std::span<float> row) {
      const std::span<const int32_t> experts = chosen.ExpertsOf(token);
      const std::span<const float> shares = Shares(input, token, experts, row);
      const auto grad_shares = grad_weights.subspan(chosen.offsets[token]);
      const float mean = Dot(DType::kF32, grad_shares.data(), shares);
      for (size_t k = 0; k < experts.size(); ++k) {
        const float grad_noisy = shares[k] * (grad_shares[k] - mean);
        grad.logits.Row(token)[experts[k]] += grad_noisy;
        if (input.mode == Mode::kInference) continue;
        const float spread = input.extra_logits.Row(token)[experts[k]];
        grad.extra_logits.Row(token)[experts[k]] +=
            grad_noisy * Noise(input, token, experts[k]) *
            scalar::Logistic(spread);
      }
    });
  }
};

MOE_REGISTER_ROUTER(NoisyTopK, "noisy_top_k",
                    "softmax of the K largest logits, with learned noise in "
                    "training");

}  // namespace
}  // namespace moe

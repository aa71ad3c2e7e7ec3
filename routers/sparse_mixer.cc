// SparseMixer (Liu et al., "GRIN: GRadient-INformed MoE"), as in Phi-3.5-MoE.
// Each of K rounds takes one of the experts that are left. Those whose logit is
// close to the largest are candidates, and the winner's weight is its softmax
// share among them.
//
// Inference takes the largest. Training samples by share, and three times in
// four cuts a winner that is not the largest to a third. The gradient ignores
// that cut, which makes it an estimate of the gradient of the choice too.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <span>

#include "moe/plugin/router.h"
#include "moe/simd/rows.h"
#include "moe/simd/scores.h"
#include "moe/simd/top_k.h"

namespace moe {
namespace {

constexpr int32_t kUndecided = -1;

class SparseMixer final : public WeighingRouter {
 public:
  explicit SparseMixer(Setup& setup)
      : jitter_(setup.options.Float(
            "jitter", 0.01,
            "candidates are within twice this fraction of the largest logit",
            {.min = 0})) {
    traits_.alters_gradient = true;
  }

  absl::Status Select(Context& context, const RouterInput& input,
                      Selection& selection) const override {
    if (input.mode == Mode::kInference) {
      SelectLargestLogits(context, input, selection);
      return absl::OkStatus();
    }
    input.ForEachToken(context, [&](int64_t token, std::span<float> shares) {
      const RandomKey key = input.key.Split("sample").Split(token);
      for (int64_t round = 0; round < input.top_k; ++round) {
        const int32_t largest = Share(input.LogitsOf(token),
                                      selection.Of(token), kUndecided, shares);
        selection.Add(token, Sample(shares, key.Uniform(round), largest));
      }
    });
    return absl::OkStatus();
  }

  void Weigh(Context& context, const RouterInput& input, const Routing& chosen,
             std::span<float> weights) const override {
    const RandomKey key = input.key.Split("cut");
    input.ForEachToken(context, [&](int64_t token, std::span<float> shares) {
      const std::span<const int32_t> winners = chosen.ExpertsOf(token);
      for (size_t round = 0; round < winners.size(); ++round) {
        const int32_t winner = winners[round];
        const int32_t largest =
            Share(input.LogitsOf(token), winners.first(round), winner, shares);
        const bool cut = input.mode == Mode::kTraining && winner != largest &&
                         key.Split(token).Uniform(round) < 0.75F;
        weights[chosen.offsets[token] + round] = shares[winner] / (cut ? 3 : 1);
      }
    });
  }

  void WeighBackward(Context& context, const RouterInput& input,
                     const Routing& chosen, std::span<const float> grad_weights,
                     const LogitGradients& grad) const override {
    input.ForEachToken(context, [&](int64_t token, std::span<float> shares) {
      const std::span<const int32_t> winners = chosen.ExpertsOf(token);
      const std::span<float> grad_logits(grad.logits.Row(token), shares.size());
      for (size_t round = 0; round < winners.size(); ++round) {
        const int32_t winner = winners[round];
        Share(input.LogitsOf(token), winners.first(round), winner, shares);
        const float pull =
            grad_weights[chosen.offsets[token] + round] * shares[winner];
        AddScaled(-pull, DType::kF32, shares.data(), grad_logits);
        grad_logits[winner] += pull;
      }
    });
  }

 private:
  // Writes each expert's share in the round after `taken`, and returns the one
  // with the largest logit. A replayed `winner` is a candidate in any case.
  int32_t Share(std::span<const float> logits, std::span<const int32_t> taken,
                int32_t winner, std::span<float> shares) const {
    // Only experts that are out may be minus infinity.
    static constexpr float kLowest = std::numeric_limits<float>::lowest();
    std::ranges::transform(logits, shares.begin(), [](float logit) {
      return std::max(logit, kLowest);
    });
    for (const int32_t expert : taken) shares[expert] = -INFINITY;
    int32_t largest = 0;
    TopK(shares, {&largest, 1});
    const float top = shares[largest];
    const float width = 2 * jitter_;
    for (float& logit : shares) {
      const bool far = top - logit > width * std::max(std::abs(logit), top);
      logit = far ? -INFINITY : logit;
    }
    if (winner != kUndecided)
      shares[winner] = std::max(logits[winner], kLowest);
    Softmax(shares, shares);
    return largest;
  }

  // `otherwise` stands in if rounding or NaN leaves the draw unspent.
  static int32_t Sample(std::span<const float> shares, float draw,
                        int32_t otherwise) {
    for (int32_t expert = 0; expert < std::ssize(shares); ++expert) {
      draw -= shares[expert];
      if (draw < 0) return expert;
    }
    return otherwise;
  }

  float jitter_;
};

MOE_REGISTER_ROUTER(SparseMixer, "sparse_mixer",
                    "one expert a round, weighted among its near ties; samples "
                    "in training");

}  // namespace
}  // namespace moe

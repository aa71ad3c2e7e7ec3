// Balanced routing by Sinkhorn's iteration (Clark et al., "Unified Scaling Laws
// for Routed Language Models"), as Megatron-LM defines it. In training, the
// rows and columns of exp(logits) are scaled until each has the same sum, and a
// token takes its K largest entries. Inference takes the K largest logits.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <span>

#include "moe/plugin/router.h"
#include "moe/simd/rows.h"
#include "moe/simd/scores.h"

namespace moe {
namespace {

class Sinkhorn final : public SelectingRouter {
 public:
  explicit Sinkhorn(Setup& setup)
      : tolerance_(setup.options.Float(
            "tolerance", 1e-4,
            "mean change of the column scales at which to stop", {.min = 0})),
        max_iterations_(setup.options.Int(
            "max_iterations", 100, "stop then at the latest", {1, 1'000'000})) {
    gating_.score = setup.top_k == 1 ? Score::kSigmoid : Score::kSoftmax;
    gating_.normalize = false;
    traits_.looks_at_other_tokens = When::kInTraining;
  }

  absl::Status Select(Context& context, const RouterInput& input,
                      Selection& selection) const override {
    if (input.mode == Mode::kInference) {
      SelectLargestLogits(context, input, selection);
      return absl::OkStatus();
    }
    // A row's own scale does not change its order.
    const std::span<float> shifts = ColumnScales(context, input);
    for (float& shift : shifts) shift = std::log(shift);
    input.ForEachToken(context, [&](int64_t token, std::span<float> row) {
      std::ranges::transform(input.LogitsOf(token), shifts, row.begin(),
                             std::plus());
      selection.AddTopK(token, row, input.top_k);
    });
    return absl::OkStatus();
  }

 private:
  static constexpr float kEpsilon = 1e-8F;

  // Softmax stands in for exp, which could overflow: the row scales absorb the
  // difference. A row with NaN becomes zeros, and so has no say.
  static ConstTensor Masses(Context& context, const RouterInput& input) {
    const Tensor masses = context.scratch().AllocateTensor(
        DType::kF32, input.tokens(), input.experts());
    input.ForEachToken(context, [&](int64_t token, std::span<float>) {
      const std::span<float> row(masses.Row(token), input.experts());
      Softmax(input.LogitsOf(token), row);
      if (std::ranges::any_of(row, [](float v) { return std::isnan(v); })) {
        std::ranges::fill(row, 0.0F);
      }
    });
    return masses;
  }

  std::span<float> ColumnScales(Context& context,
                                const RouterInput& input) const {
    const ConstTensor masses = Masses(context, input);
    const auto scales = context.scratch().Allocate<float>(masses.cols);
    const auto sums = context.scratch().Allocate<float>(masses.cols);
    std::ranges::fill(scales, 1.0F);
    for (int64_t iteration = 0; iteration < max_iterations_; ++iteration) {
      std::ranges::fill(sums, 0.0F);
      for (int64_t token = 0; token < masses.rows; ++token) {
        const float* row = masses.Row(token);
        const float sum = Dot(DType::kF32, row, scales) + kEpsilon;
        AddScaled(1 / (masses.rows * sum), DType::kF32, row, sums);
      }
      float change = 0;
      for (int64_t expert = 0; expert < masses.cols; ++expert) {
        const float scale = 1 / (masses.cols * (sums[expert] + kEpsilon));
        change += std::abs(scale - scales[expert]);
        scales[expert] = scale;
      }
      if (change <= tolerance_ * masses.cols) break;
    }
    return scales;
  }

  float tolerance_;
  int64_t max_iterations_;
};

MOE_REGISTER_ROUTER(Sinkhorn, "sinkhorn",
                    "in training, balances the whole batch; at inference, the "
                    "K largest logits");

}  // namespace
}  // namespace moe

#include "moe/plugin/router.h"

#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"

namespace moe {

HostParameter* Router::Setup::AddBuffer(std::string_view name,
                                        std::vector<int64_t> shape,
                                        float initial) const {
  return parameters.AddHost({.name = absl::StrCat("router.", name),
                             .shape = std::move(shape),
                             .trainable = false,
                             .initial_mean = initial});
}

void Router::ReadScore(Options& options) {
  gating_.score =
      options.Choice<Score>("score",
                            {{"sigmoid", Score::kSigmoid},
                             {"softmax", Score::kSoftmax},
                             {"sqrt_softplus", Score::kSqrtSoftplus}},
                            "score function");
}

void Router::ReadBiasOptions(Options& options, bool on_by_default) {
  gating_.selection_bias = options.Bool(
      "selection_bias", on_by_default, "choose by score plus a balancing bias");
  gating_.bias_update_rate = options.Float(
      "bias_update_rate", 0.001, "how far a step moves the bias", {.min = 0});
}

}  // namespace moe

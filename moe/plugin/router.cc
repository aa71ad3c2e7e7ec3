#include "moe/plugin/router.h"

namespace moe {

void Router::ReadBiasOptions(Options& options, bool on_by_default) {
  gating_.selection_bias = options.Bool(
      "selection_bias", on_by_default, "choose by score plus a balancing bias");
  gating_.bias_update_rate = options.Float(
      "bias_update_rate", 0.001, "how far a step moves the bias", {.min = 0});
}

}  // namespace moe

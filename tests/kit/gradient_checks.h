// The conformance checks that compare gradients with finite differences.

#ifndef TESTS_KIT_GRADIENT_CHECKS_H_
#define TESTS_KIT_GRADIENT_CHECKS_H_

#include "absl/status/status.h"
#include "moe/layer/layer.h"

namespace moe::kit {

// Of the output. A gradient that the router says is an estimate must only not
// point the opposite way.
absl::Status TrueGradients(MoELayer& layer, Mode mode);

// Of the router's own loss, which may be too small to show beside the output's.
absl::Status TrueLossGradients(MoELayer& layer, Mode mode);

}  // namespace moe::kit

#endif  // TESTS_KIT_GRADIENT_CHECKS_H_

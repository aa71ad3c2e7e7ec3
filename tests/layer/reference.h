// A dense model of the layer in double precision, one token at a time. It is
// the one deliberate second copy of the formulas: it takes the layer's config,
// its stored values and its router's description, and calls none of its
// arithmetic.
//
// Of a router that makes its own choice, or computes its own weights, it takes
// that part as given. tests/routers checks those parts.

#ifndef TESTS_LAYER_REFERENCE_H_
#define TESTS_LAYER_REFERENCE_H_

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "moe/layer/layer.h"
#include "tests/kit/trial.h"

namespace moe::kit {

// Runs `sample`, which has no mask, and checks the routing and the output
// against the model, and every gradient against its finite differences. The
// tolerance follows from the formats of the weights and of the input.
absl::Status MatchesReference(const MoELayer& layer, const Sample& sample,
                              int threads = 1);

// For slow tests: every format, but only two of the many that share the affine
// kernel. tests/kernels checks each of those.
std::vector<std::string> DistinctFormats();

}  // namespace moe::kit

#endif  // TESTS_LAYER_REFERENCE_H_

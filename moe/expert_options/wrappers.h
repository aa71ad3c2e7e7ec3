// The options of ExpertsConfig that apply to any kind of expert. Each is an
// Expert around another, made of backend operations and work on whole rows.

#ifndef MOE_EXPERT_OPTIONS_WRAPPERS_H_
#define MOE_EXPERT_OPTIONS_WRAPPERS_H_

#include <cstdint>
#include <memory>

#include "moe/plugin/expert.h"

namespace moe {

// expert(w * x) in place of w * expert(x).
std::unique_ptr<Expert> WithWeightedInput(std::unique_ptr<Expert> inner);

// up(experts(down(x))), where `inner` works at the width `latent`. Adds
// "<prefix>.latent_down" and "<prefix>.latent_up", which are never quantised.
std::unique_ptr<Expert> WithLatent(std::unique_ptr<Expert> inner,
                                   Expert::Setup setup, int64_t latent);

// The groups after the `count` of `inner` add w * x.
std::unique_ptr<Expert> WithIdentities(std::unique_ptr<Expert> inner,
                                       int64_t count);

// Adds "<prefix>.output_bias" to every token's sum.
std::unique_ptr<Expert> WithOutputBias(std::unique_ptr<Expert> inner,
                                       const Expert::Setup& setup);

}  // namespace moe

#endif  // MOE_EXPERT_OPTIONS_WRAPPERS_H_

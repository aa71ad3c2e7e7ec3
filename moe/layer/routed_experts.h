// The routed experts of a config: the plugin, inside a wrapper for each option
// that applies to any kind of expert.

#ifndef MOE_LAYER_ROUTED_EXPERTS_H_
#define MOE_LAYER_ROUTED_EXPERTS_H_

#include <memory>

#include "moe/config/config.h"
#include "moe/plugin/expert.h"

namespace moe {

// The result takes plans of `config.count + config.identity_count` groups.
std::unique_ptr<Expert> CreateRoutedExperts(const ExpertsConfig& config,
                                            Registry<Expert>::Factory create,
                                            const Expert::Setup& setup);

}  // namespace moe

#endif  // MOE_LAYER_ROUTED_EXPERTS_H_

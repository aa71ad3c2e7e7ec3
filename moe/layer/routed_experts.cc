#include "moe/layer/routed_experts.h"

#include <memory>

namespace moe {

std::unique_ptr<Expert> CreateRoutedExperts(const ExpertsConfig& /*config*/,
                                            Registry<Expert>::Factory create,
                                            Expert::Setup setup) {
  return create(setup);
}

}  // namespace moe

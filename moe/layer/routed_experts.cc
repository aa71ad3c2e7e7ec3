#include "moe/layer/routed_experts.h"

#include <memory>
#include <utility>

#include "moe/expert_options/wrappers.h"

namespace moe {

std::unique_ptr<Expert> CreateRoutedExperts(const ExpertsConfig& config,
                                            Registry<Expert>::Factory create,
                                            const Expert::Setup& setup) {
  Expert::Setup inner = setup;
  if (config.latent > 0) inner.d_model = config.latent;
  std::unique_ptr<Expert> experts = create(inner);
  if (config.weigh_input) experts = WithWeightedInput(std::move(experts));
  if (config.latent > 0)
    experts = WithLatent(std::move(experts), setup, config.latent);
  if (config.identity_count > 0)
    experts = WithIdentities(std::move(experts), config.count);
  if (config.output_bias) experts = WithOutputBias(std::move(experts), setup);
  return experts;
}

}  // namespace moe

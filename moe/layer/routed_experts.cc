#include "moe/layer/routed_experts.h"

#include <memory>
#include <utility>

#include "moe/expert_options/wrappers.h"
#include "moe/parallel/dispatch.h"

namespace moe {

std::unique_ptr<Expert> CreateRoutedExperts(const ExpertsConfig& config,
                                            Registry<Expert>::Factory create,
                                            const Expert::Setup& setup) {
  Expert::Setup inner = setup;
  if (config.latent > 0) inner.d_model = config.latent;
  const Partition* partition = setup.parameters.partition();
  if (partition != nullptr) inner.count = std::ssize(partition->held());
  std::unique_ptr<Expert> experts = create(inner);
  if (config.weigh_input) experts = WithWeightedInput(std::move(experts));
  if (partition != nullptr)
    experts = WithDispatch(std::move(experts), *partition, !config.weigh_input);
  if (config.latent > 0)
    experts = WithLatent(std::move(experts), setup, config.latent);
  if (config.identity_count > 0)
    experts = WithIdentities(std::move(experts), config.count);
  if (config.output_bias) experts = WithOutputBias(std::move(experts), setup);
  return experts;
}

}  // namespace moe

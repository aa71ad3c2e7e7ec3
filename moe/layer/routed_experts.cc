#include "moe/layer/routed_experts.h"

#include <memory>
#include <utility>

#include "moe/dispatch/dispatch.h"
#include "moe/expert_options/wrappers.h"

namespace moe {

std::unique_ptr<Expert> CreateRoutedExperts(const ExpertsConfig& config,
                                            Registry<Expert>::Factory create,
                                            const Expert::Setup& setup) {
  Expert::Setup inner = setup;
  if (config.latent > 0) inner.d_model = config.latent;
  const Partition* partition = setup.parameters.partition();
  if (partition != nullptr) inner.count = std::ssize(partition->held());
  std::unique_ptr<Expert> experts = create(inner);
  // Weighing makes a token of each assignment. That is left to the experts'
  // rank, unless the rounding has to be that of one process.
  const bool weighs_at_home =
      partition != nullptr && partition->parallelism.combine == Combine::kRows;
  if (weighs_at_home) experts = WithDispatch(std::move(experts), *partition);
  if (config.weigh_input) experts = WithWeightedInput(std::move(experts));
  if (partition != nullptr && !weighs_at_home)
    experts = WithDispatch(std::move(experts), *partition);
  if (config.latent > 0)
    experts = WithLatent(std::move(experts), setup, config.latent);
  if (config.identity_count > 0)
    experts = WithIdentities(std::move(experts), config.count);
  if (config.output_bias) experts = WithOutputBias(std::move(experts), setup);
  return experts;
}

}  // namespace moe

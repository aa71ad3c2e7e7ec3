#include "moe/plugin/backend.h"

#include <memory>
#include <span>

#include "moe/base/status.h"

namespace moe {

absl::Status Backend::ProjectEach(
    Context& context, const Plan& plan, ConstTensor x,
    std::span<const Projection> projections) const {
  for (const auto& [linear, y] : projections)
    MOE_RETURN_IF_ERROR(Project(context, plan, x, linear, {}, y, {}));
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<Backend>> NewBackend(
    const BackendConfig& config) {
  const auto entry = Registry<Backend>::Global().Find(config.type);
  MOE_RETURN_IF_ERROR(Within("backend.type", entry.status()));
  Options options = PluginOptions("backend", config.options);
  Backend::Setup setup{options};
  std::unique_ptr<Backend> backend = entry->create(setup);
  MOE_RETURN_IF_ERROR(options.Finish());
  return backend;
}

}  // namespace moe

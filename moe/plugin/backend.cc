#include "moe/plugin/backend.h"

#include <memory>

#include "moe/base/status.h"

namespace moe {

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

// A backend apart from any layer.

#ifndef TOOLS_BENCH_NEW_BACKEND_H_
#define TOOLS_BENCH_NEW_BACKEND_H_

#include <memory>

#include "absl/status/statusor.h"
#include "moe/base/status.h"
#include "moe/config/config.h"
#include "moe/plugin/backend.h"

namespace moe {

inline absl::StatusOr<std::unique_ptr<Backend>> NewBackend(
    const BackendConfig& config) {
  MOE_ASSIGN_OR_RETURN(const auto entry,
                       Registry<Backend>::Global().Find(config.type));
  Options options = PluginOptions("backend", config.options);
  Backend::Setup setup = {options};
  return entry.create(setup);
}

}  // namespace moe

#endif  // TOOLS_BENCH_NEW_BACKEND_H_

// What a loadable plugin file exports, and the loader looks up.

#ifndef MOE_PLUGIN_LIBRARY_H_
#define MOE_PLUGIN_LIBRARY_H_

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "moe/formats/format.h"
#include "moe/plugin/backend.h"
#include "moe/plugin/expert.h"
#include "moe/plugin/registry.h"
#include "moe/plugin/router.h"

namespace moe {

// A hash of every header that the plugin interfaces include. The build
// generates it, so it cannot be forgotten when a layout changes.
const char* InterfaceVersion();

struct Registries {
  const Registry<Router>* routers;
  const Registry<Expert>* experts;
  const Registry<Backend>* backends;
  // The library's own Format::Names, Format::FromName and Format::Problem.
  std::vector<std::string> (*format_names)();
  std::optional<Format> (*format_named)(std::string_view name);
  std::string (*format_problem)(std::string_view name);
};

}  // namespace moe

extern "C" {
// This function must keep its name and type in every version.
const char* moe_plugin_interface_version();
// Only for a caller of the same version.
void moe_plugin_registries(moe::Registries* registries);
}

#endif  // MOE_PLUGIN_LIBRARY_H_

// Loads plugins from a shared library that `moe_plugin(loadable = True)` built.
//
// Such a file carries its own copy of the code that it calls, and registries of
// its own, whose entries the loader copies. So any program or extension module
// can load one, however it was linked, and a refused file changes nothing.

#ifndef MOE_PLUGIN_LOADER_H_
#define MOE_PLUGIN_LOADER_H_

#include <filesystem>

#include "absl/status/status.h"

namespace moe {

// Registers the file's routers, experts and backends, for the rest of the
// process's life. Loading a file again does nothing. Refuses one that was built
// for another interface version, registers nothing, or uses a name that is
// taken. Errors name the file. Like any program, the file must be trusted.
absl::Status LoadPlugin(const std::filesystem::path& path);

}  // namespace moe

#endif  // MOE_PLUGIN_LOADER_H_

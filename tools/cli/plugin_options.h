// What options a plugin takes, learnt by constructing it for a small layer.

#ifndef TOOLS_CLI_PLUGIN_OPTIONS_H_
#define TOOLS_CLI_PLUGIN_OPTIONS_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "moe/config/config.h"
#include "moe/config/options.h"

namespace moe::cli {

// `Interface` is Router, Expert or Backend.
template <typename Interface>
absl::StatusOr<std::vector<OptionInfo>> OptionsOf(const std::string& name);

// Changes the router's type. Keeps the options that the new router accepts.
absl::Status SwapRouter(LayerConfig& config, const std::string& name);

}  // namespace moe::cli

#endif  // TOOLS_CLI_PLUGIN_OPTIONS_H_

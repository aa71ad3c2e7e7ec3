// A layer's config and size, for people.

#ifndef TOOLS_CLI_DESCRIBE_H_
#define TOOLS_CLI_DESCRIBE_H_

#include <string>
#include <string_view>

#include "moe/config/config.h"
#include "moe/layer/layer.h"

namespace moe::cli {

// Indented lines for the width, the router, the experts and the parameters.
std::string DescribeLayer(const LayerConfig& config,
                          const LayerSummary& summary);

// Total and active parameters, and memory.
std::string SizeText(const LayerSummary& summary);

// An indented line in the same columns.
std::string Field(std::string_view name, std::string_view value);

}  // namespace moe::cli

#endif  // TOOLS_CLI_DESCRIBE_H_

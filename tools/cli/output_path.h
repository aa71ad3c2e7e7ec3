// Checks, before any work, that a command may write where it was asked to.

#ifndef TOOLS_CLI_OUTPUT_PATH_H_
#define TOOLS_CLI_OUTPUT_PATH_H_

#include <string>
#include <vector>

#include "absl/status/status.h"

namespace moe::cli {

// An error if `output` cannot be written, or is a training checkpoint, one of
// `inputs` or a file of --model. Any of the paths may be empty.
absl::Status CheckOutputPath(const std::string& output,
                             const std::vector<std::string>& inputs = {});

}  // namespace moe::cli

#endif  // TOOLS_CLI_OUTPUT_PATH_H_

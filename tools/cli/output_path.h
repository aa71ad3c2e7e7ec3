// Checks, before any work, that a command may write where it was asked to.

#ifndef TOOLS_CLI_OUTPUT_PATH_H_
#define TOOLS_CLI_OUTPUT_PATH_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"

namespace moe::cli {

// What a file is to hold.
enum class Content : uint8_t { kResults, kLayers, kText };

// An error if `output` cannot be written, or is a training checkpoint, holds
// tensors of another `content`, or is one of `inputs` or a file of `model`. Any
// of the paths may be empty.
absl::Status CheckOutputPath(const std::string& output, Content content,
                             const std::vector<std::string>& inputs,
                             const std::string& model = "");

}  // namespace moe::cli

#endif  // TOOLS_CLI_OUTPUT_PATH_H_

// A subcommand's arguments and its help. Abseil parses the values; its own
// parser is not used, because it takes every flag of the program, prints errors
// of several lines, and exits.

#ifndef TOOLS_CLI_ARGUMENTS_H_
#define TOOLS_CLI_ARGUMENTS_H_

#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "tools/cli/command.h"

namespace moe::cli {

// Sets the flags and returns the operands. `arguments` follow the command's
// name.
absl::StatusOr<std::vector<std::string>> ApplyArguments(
    const Command& command, std::span<const std::string> arguments);

std::string Help();
std::string Help(const Command& command);

}  // namespace moe::cli

#endif  // TOOLS_CLI_ARGUMENTS_H_

// The `moe` command, for main() or for another host such as Python.

#ifndef TOOLS_CLI_CLI_H_
#define TOOLS_CLI_CLI_H_

#include <span>
#include <string>
#include "absl/status/status.h"

namespace moe::cli {

// `arguments` follow the program's name. Returns the exit status: 0, or, after
// one line on stderr, 2 for a mistake in the arguments and 1 for any other
// failure. Makes the process ignore SIGPIPE and SIGXFSZ. One call at a time.
int Main(std::span<const std::string> arguments);

// The end of Main: prints the error, if any, and returns the exit status. Ranks
// wait for each other here, and print the first error of any once.
int Conclude(absl::Status status);

}  // namespace moe::cli

#endif  // TOOLS_CLI_CLI_H_

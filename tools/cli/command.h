// A subcommand of `moe` is one source file, which registers it:
//
//   struct BenchFlags {
//     void AddTo(Parser& parser) {
//       parser.AddSwitch("--router-only", &router_only, "time the router");
//       layer.AddTo(parser);
//     }
//     bool router_only = false;
//     LayerFlags layer;  // From layer_flags.h.
//   };
//
//   absl::Status Bench(const BenchFlags& flags, Operands operands);
//
//   MOE_REGISTER_COMMAND({
//       .name = "bench",
//       .summary = "times a layer",
//       .bind = Bind<BenchFlags, Bench>,
//   });
//
// It prints its results to stdout. The frame prints its error, and exits with
// 1, or with 2 for a UsageError.

#ifndef TOOLS_CLI_COMMAND_H_
#define TOOLS_CLI_COMMAND_H_

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "moe/base/status.h"
#include "tools/cli/parser.h"

namespace moe::cli {

// The arguments without a flag.
using Operands = std::span<const std::string>;
using Action = std::function<absl::Status(Operands)>;

struct Command {
  std::string_view name;
  std::string_view summary;  // One line, for the list of subcommands.
  // For its own help, after the summary: lines of up to 80 columns.
  std::string_view details;
  std::string_view operands;  // As help shows them, such as "DIR".
  size_t most_operands = 0;
  // Adds the flags, and returns what to call when they have been read.
  Action (*bind)(Parser&);
};

template <typename Flags, absl::Status (*Run)(const Flags&, Operands)>
Action Bind(Parser& parser) {
  const auto flags = std::make_shared<Flags>();
  flags->AddTo(parser);
  return [flags](Operands operands) { return Run(*flags, operands); };
}

bool RegisterCommand(Command command);
// By name.
std::span<const Command> Commands();

}  // namespace moe::cli

#define MOE_REGISTER_COMMAND(...)                                        \
  [[maybe_unused]] static const bool MOE_CONCAT(kRegistered, __LINE__) = \
      ::moe::cli::RegisterCommand(__VA_ARGS__)

#endif  // TOOLS_CLI_COMMAND_H_

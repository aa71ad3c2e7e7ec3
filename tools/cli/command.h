// A subcommand of `moe` is one source file, which registers it:
//
//   ABSL_FLAG(bool, router_only, false, "time the router alone");
//
//   MOE_REGISTER_COMMAND({
//       .name = "bench",
//       .summary = "times a layer",
//       .flags = LayerFlags({{FLAGS_router_only}, {FLAGS_output, "FILE"}}),
//       .run = Bench,
//   });
//
// Users write --router-only or --router_only. A flag that is not in the list is
// refused. Flags that several subcommands take are in common_flags.h.

#ifndef TOOLS_CLI_COMMAND_H_
#define TOOLS_CLI_COMMAND_H_

#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "absl/flags/commandlineflag.h"
#include "absl/flags/flag.h"
#include "absl/flags/reflection.h"
#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "moe/base/status.h"

namespace moe::cli {

struct Flag {
  // `value` stands for the value in help, as in "FILE". `help` replaces the
  // flag's own text, for this subcommand.
  template <typename T>
  // NOLINTNEXTLINE(google-explicit-constructor): for lists of flags.
  Flag(const absl::Flag<T>& flag, std::string_view value = "VALUE",
       std::string_view help = "")
      : flag(&flag), reflect(Reflect<T>), value(value), help(help) {}

  const absl::CommandLineFlag& handle() const { return reflect(flag); }

  // Not looked at before main(): it may belong to another source file.
  const void* flag;
  const absl::CommandLineFlag& (*reflect)(const void*);
  std::string_view value;
  std::string_view help;

 private:
  template <typename T>
  static const absl::CommandLineFlag& Reflect(const void* flag) {
    return absl::GetFlagReflectionHandle(
        *static_cast<const absl::Flag<T>*>(flag));
  }
};

struct Command {
  std::string_view name;
  std::string_view summary;  // One line, for the list of subcommands.
  // For its own help, after the summary: lines of up to 80 columns.
  std::string_view details;
  // How help shows the one argument without a flag, such as "DIR". If this is
  // empty, there may be none.
  std::string_view operand;
  std::vector<Flag> flags;
  // Gets the operand, or an empty string. Prints its results to stdout. The
  // frame prints the error, and exits with 1, or with 2 for a UsageError.
  absl::Status (*run)(const std::string& operand);
  // In place of `run`, for any number of operands.
  absl::Status (*run_many)(std::span<const std::string> operands) = nullptr;
};

bool RegisterCommand(Command command);
// By name.
std::span<const Command> Commands();

// Marks an error as a mistake in the command line.
absl::Status UsageError(std::string_view message);
bool IsUsageError(const absl::Status& status);

// A usage error, unless the flag's value is from `least` to `most`.
template <typename T>
absl::Status CheckRange(std::string_view flag, T value,
                        std::type_identity_t<T> least,
                        std::type_identity_t<T> most) {
  if (value >= least && value <= most) return absl::OkStatus();
  return UsageError(absl::StrCat(flag, " is ", value, ", but must be from ",
                                 least, " to ", most));
}

// With "-" for each "_".
std::string Dashed(std::string_view name);
// As users write it: "--router-only".
std::string Spelling(const absl::CommandLineFlag& flag);

}  // namespace moe::cli

#define MOE_REGISTER_COMMAND(...)                                        \
  [[maybe_unused]] static const bool MOE_CONCAT(kRegistered, __LINE__) = \
      ::moe::cli::RegisterCommand(__VA_ARGS__)

#endif  // TOOLS_CLI_COMMAND_H_

#include "tools/cli/command.h"

#include <algorithm>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/base/no_destructor.h"
#include "absl/strings/str_replace.h"

ABSL_FLAG(std::vector<std::string>, plugin, {},
          "a library of routers, experts or backends to load; may be repeated");

namespace moe::cli {
namespace {

constexpr std::string_view kUsagePayload = "moekit/usage";

std::vector<Command>& Registered() {
  static absl::NoDestructor<std::vector<Command>> commands;
  return *commands;
}

}  // namespace

bool RegisterCommand(Command command) {
  command.flags.emplace_back(FLAGS_plugin, "FILE.so");
  std::vector<Command>& commands = Registered();
  const auto place =
      std::ranges::upper_bound(commands, command.name, {}, &Command::name);
  commands.insert(place, std::move(command));
  return true;
}

std::span<const Command> Commands() { return Registered(); }

absl::Status UsageError(std::string_view message) {
  absl::Status status = absl::InvalidArgumentError(message);
  status.SetPayload(kUsagePayload, {});
  return status;
}

bool IsUsageError(const absl::Status& status) {
  return status.GetPayload(kUsagePayload).has_value();
}

std::string Dashed(std::string_view name) {
  return absl::StrReplaceAll(name, {{"_", "-"}});
}

std::string Spelling(const absl::CommandLineFlag& flag) {
  return "--" + Dashed(flag.Name());
}

}  // namespace moe::cli

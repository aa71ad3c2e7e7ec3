#include "tools/cli/command.h"

#include <algorithm>
#include <span>
#include <vector>

#include "absl/base/no_destructor.h"

namespace moe::cli {
namespace {

std::vector<Command>& Registered() {
  static absl::NoDestructor<std::vector<Command>> commands;
  return *commands;
}

}  // namespace

bool RegisterCommand(Command command) {
  std::vector<Command>& commands = Registered();
  const auto place =
      std::ranges::upper_bound(commands, command.name, {}, &Command::name);
  commands.insert(place, command);
  return true;
}

std::span<const Command> Commands() { return Registered(); }

}  // namespace moe::cli

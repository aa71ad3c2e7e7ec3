#include "tools/cli/arguments.h"

#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "moe/base/names.h"
#include "tools/cli/text.h"

namespace moe::cli {
namespace {

bool IsSwitch(const Flag& flag) { return flag.handle().IsOfType<bool>(); }

absl::StatusOr<Flag> FindFlag(const Command& command, std::string_view given) {
  const std::string name =
      (absl::StartsWith(given, "--") ? "" : "-") + Dashed(given);
  std::vector<std::string> valid;
  for (const Flag& flag : command.flags) {
    if (valid.emplace_back(Spelling(flag.handle())) == name) return flag;
  }
  valid.emplace_back("--help");
  return UsageError(UnknownName("flag", given, valid));
}

bool Parse(const Flag& flag, std::string_view value) {
  std::string ignored;
  return absl::FindCommandLineFlag(flag.handle().Name())
      ->ParseFrom(value, &ignored);
}

// A host may run several commands. absl::FlagSaver would log to stderr.
void RestoreDefaults() {
  for (const Command& command : Commands()) {
    for (const Flag& flag : command.flags)
      Parse(flag, flag.handle().DefaultValue());
  }
}

absl::Status Set(const Flag& flag, std::string_view value) {
  if (value.empty()) {
    return UsageError(absl::StrCat(Spelling(flag.handle()), " needs a value"));
  }
  // A list that starts empty grows each time that its flag is given.
  const absl::CommandLineFlag& handle = flag.handle();
  const bool grows = handle.IsOfType<std::vector<std::string>>() &&
                     handle.DefaultValue().empty() &&
                     !handle.CurrentValue().empty();
  if (Parse(flag,
            absl::StrCat(grows ? handle.CurrentValue() + "," : "", value))) {
    return absl::OkStatus();
  }
  return UsageError(absl::StrCat(
      Spelling(flag.handle()), " cannot be \"", value, "\"; it is ",
      flag.help.empty() ? flag.handle().Help() : flag.help));
}

std::string Explain(const Flag& flag) {
  std::string text =
      flag.help.empty() ? flag.handle().Help() : std::string(flag.help);
  const std::string fallback = flag.handle().DefaultValue();
  if (!fallback.empty() && fallback != "false") {
    absl::StrAppend(&text, " (default: ", fallback, ")");
  }
  return text;
}

}  // namespace

absl::StatusOr<std::vector<std::string>> ApplyArguments(
    const Command& command, std::span<const std::string> arguments) {
  RestoreDefaults();
  std::vector<std::string> operands;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const std::string_view argument = arguments[i];
    if (!absl::StartsWith(argument, "-")) {
      if (command.operand.empty() ||
          (!operands.empty() && command.run_many == nullptr)) {
        return UsageError(absl::StrCat("unexpected argument \"", argument,
                                       "\"; see moe ", command.name,
                                       " --help"));
      }
      operands.emplace_back(argument);
      continue;
    }
    const size_t equals = argument.find('=');
    MOE_ASSIGN_OR_RETURN(const Flag flag,
                         FindFlag(command, argument.substr(0, equals)));
    std::string_view value;
    if (equals != std::string_view::npos) {
      value = argument.substr(equals + 1);
    } else if (IsSwitch(flag)) {
      value = "true";
    } else if (i + 1 < arguments.size() &&
               !absl::StartsWith(arguments[i + 1], "--")) {
      value = arguments[++i];
    }
    MOE_RETURN_IF_ERROR(Set(flag, value));
  }
  return operands;
}

std::string Help() {
  std::string text =
      "moe runs, trains and times Mixture-of-Experts layers.\n\n"
      "Usage: moe COMMAND [flags]\n\nCommands:\n";
  for (const Command& command : Commands()) {
    text += Definition(command.name, command.summary, 12);
  }
  return text + "\n`moe COMMAND --help` lists a command's flags.\n";
}

std::string Help(const Command& command) {
  std::string text =
      absl::StrFormat("moe %s %s.\n\nUsage: moe %s%s%s [flags]\n\n",
                      command.name, command.summary, command.name,
                      command.operand.empty() ? "" : " ", command.operand);
  if (!command.details.empty()) absl::StrAppend(&text, command.details, "\n\n");
  text += "Flags:\n";
  constexpr int kColumn = 24;
  for (const Flag& flag : command.flags) {
    text += Definition(
        IsSwitch(flag) ? Spelling(flag.handle())
                       : absl::StrCat(Spelling(flag.handle()), " ", flag.value),
        Explain(flag), kColumn);
  }
  return text + Definition("--help", "show this text", kColumn);
}

}  // namespace moe::cli

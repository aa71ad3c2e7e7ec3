#include "tools/cli/cli.h"

#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "moe/base/names.h"
#include "moe/plugin/loader.h"
#include "tools/cli/command.h"
#include "tools/cli/job.h"
#include "tools/cli/text.h"

namespace moe::cli {
namespace {

std::string Overview() {
  std::string text =
      "moe runs, trains and times Mixture-of-Experts layers.\n\n"
      "Usage: moe COMMAND [flags]\n\nCommands:\n";
  for (const Command& command : Commands()) {
    text += Definition(command.name, command.summary, 12);
  }
  return text + "\n`moe COMMAND --help` lists a command's flags.\n";
}

absl::StatusOr<const Command*> FindCommand(std::string_view name) {
  std::vector<std::string> names;
  for (const Command& command : Commands()) {
    if (command.name == name) return &command;
    names.emplace_back(command.name);
  }
  return UsageError(UnknownName("command", name, names));
}

// `bazel run` starts in the runfiles. A script that it started passes the
// variable on, and may have changed to a folder of its own choice.
void ReturnToUsersFolder() {
  const char* folder = std::getenv("BUILD_WORKING_DIRECTORY");
  if (folder != nullptr &&
      absl::StrContains(std::filesystem::current_path().string(),
                        ".runfiles")) {
    std::filesystem::current_path(folder);
  }
}

absl::Status Execute(const Command& command,
                     std::span<const std::string> arguments) {
  Parser parser(
      absl::StrCat("moe ", command.name, " [flags] ", command.operands),
      absl::StrCat("moe ", command.name, " ", command.summary, ".",
                   command.details.empty() ? "" : "\n\n", command.details));
  const Action run = command.bind(parser);
  std::vector<std::string> plugins;
  parser.Add(
      "--plugin", &plugins, "FILE.so",
      "a library of routers, experts or backends to load; may be repeated");
  MOE_ASSIGN_OR_RETURN(const auto operands, parser.Parse(arguments));
  if (!operands) {
    absl::PrintF("%s", parser.Help());
    return absl::OkStatus();
  }
  if (operands->size() > command.most_operands) {
    return UsageError(absl::StrCat("unexpected argument \"",
                                   (*operands)[command.most_operands],
                                   "\"; see moe ", command.name, " --help"));
  }
  ReturnToUsersFolder();
  for (const std::string& file : plugins) MOE_RETURN_IF_ERROR(LoadPlugin(file));
  return run(*operands);
}

absl::Status Dispatch(std::span<const std::string> arguments) {
  const bool help = arguments.empty() || arguments.front() == "help" ||
                    arguments.front() == "--help" || arguments.front() == "-h";
  if (help && arguments.size() < 2) {
    absl::PrintF("%s", Overview());
    return absl::OkStatus();
  }
  MOE_ASSIGN_OR_RETURN(const Command* command,
                       FindCommand(arguments[help ? 1 : 0]));
  return help ? Execute(*command, {{"--help"}})
              : Execute(*command, arguments.subspan(1));
}

absl::Status CatchAll(std::span<const std::string> arguments) {
  try {
    return CatchFailures([&] { return Dispatch(arguments); });
  } catch (const std::exception& error) {
    return absl::InternalError(error.what());
  }
}

absl::Status FlushResults() {
  constexpr std::string_view kFailure = "cannot write to standard output";
  if (std::fflush(stdout) != 0) return absl::ErrnoToStatus(errno, kFailure);
  return std::ferror(stdout) == 0 ? absl::OkStatus()
                                  : absl::DataLossError(kFailure);
}

}  // namespace

int Main(std::span<const std::string> arguments) {
  // A closed pipe and a file over the size limit then fail a write instead.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  absl::Status status = CatchAll(arguments);
  status.Update(FlushResults());
  return Conclude(status);
}

int Conclude(absl::Status status) {
  const Job& job = Job::Current();
  if (job.ranks != nullptr) status = job.ranks->Finish(status);
  if (status.ok()) return 0;
  if (job.is_first_rank() || !job.ranks->broken().ok())
    absl::FPrintF(stderr, "moe: %s\n", Printable(status.message()));
  return IsUsageError(status) ? 2 : 1;
}

}  // namespace moe::cli

#include "tools/cli/cli.h"

#include <algorithm>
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

#include "absl/flags/declare.h"
#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "moe/base/names.h"
#include "moe/plugin/loader.h"
#include "tools/cli/arguments.h"
#include "tools/cli/command.h"
#include "tools/cli/job.h"
#include "tools/cli/text.h"

// Every subcommand has it.
ABSL_DECLARE_FLAG(std::vector<std::string>, plugin);

namespace moe::cli {
namespace {

bool AsksForHelp(std::string_view argument) {
  return argument == "--help" || argument == "-help" || argument == "-h";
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

absl::Status Dispatch(std::span<const std::string> arguments) {
  const bool help_first = arguments.empty() || arguments.front() == "help" ||
                          AsksForHelp(arguments.front());
  if (help_first && arguments.size() < 2) {
    absl::PrintF("%s", Help());
    return absl::OkStatus();
  }
  MOE_ASSIGN_OR_RETURN(const Command* command,
                       FindCommand(arguments[help_first ? 1 : 0]));
  if (help_first || std::ranges::any_of(arguments, AsksForHelp)) {
    absl::PrintF("%s", Help(*command));
    return absl::OkStatus();
  }
  MOE_ASSIGN_OR_RETURN(const std::vector<std::string> operands,
                       ApplyArguments(*command, arguments.subspan(1)));
  ReturnToUsersFolder();
  for (const std::string& file : absl::GetFlag(FLAGS_plugin)) {
    MOE_RETURN_IF_ERROR(LoadPlugin(file));
  }
  if (command->run_many != nullptr) return command->run_many(operands);
  return command->run(operands.empty() ? "" : operands.front());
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

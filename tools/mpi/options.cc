#include "tools/mpi/options.h"

#include <algorithm>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "moe/base/names.h"
#include "tools/cli/command.h"

namespace moe::cli {
namespace {

constexpr int kMostLocalRanks = 1024;

absl::Status Set(MpiOptions& options, const std::string& name,
                 const std::string& value) {
  const auto expect = [&](bool valid, const auto&... rule) {
    if (valid) return absl::OkStatus();
    return UsageError(
        absl::StrCat(name, " is \"", value, "\", but must be ", rule...));
  };
  if (name == "-n") {
    int& ranks = options.local_ranks;
    return expect(absl::SimpleAtoi(value, &ranks) && ranks >= 1 &&
                      ranks <= kMostLocalRanks,
                  "from 1 to ", kMostLocalRanks);
  }
  if (name == "--time-limit") {
    double& seconds = options.time_limit_seconds;
    return expect(absl::SimpleAtod(value, &seconds) && seconds > 0,
                  "a number of seconds above 0");
  }
  if (name == "--combine") {
    options.combine = value == "rows" ? Combine::kRows : Combine::kSums;
    return expect(value == "rows" || value == "sums", "sums or rows");
  }
  if (name == "--place-by") {
    options.place_by = value;
    return expect(!value.empty(), "a file");
  }
  const std::vector<std::string> names = {"-n", "--combine", "--place-by",
                                          "--time-limit"};
  return UsageError(absl::StrCat(UnknownName("option", name, names),
                                 "; a command's flags follow its name"));
}

}  // namespace

absl::StatusOr<MpiOptions> MpiOptions::Parse(
    std::span<const std::string> arguments) {
  MpiOptions options;
  auto next = arguments.begin();
  while (next != arguments.end() && next->starts_with('-')) {
    if (*next == "--help" || *next == "-help" || *next == "-h") return options;
    const bool joined = next->find('=') != std::string::npos;
    std::pair<std::string, std::string> option =
        absl::StrSplit(*next++, absl::MaxSplits('=', 1));
    auto& [name, value] = option;
    absl::StrReplaceAll({{"_", "-"}}, &name);
    if (!joined && next != arguments.end()) value = *next++;
    MOE_RETURN_IF_ERROR(Set(options, name, value));
    if (name != "-n") options.for_ranks.push_back(name + "=" + value);
  }
  if (next != arguments.end() && *next == "help") {
    if (++next == arguments.end()) return options;
    options.command = {*next, "--help"};
  } else {
    options.command.assign(next, arguments.end());
  }
  const std::vector<std::string> commands = {"bench", "run", "train"};
  if (!options.command.empty() &&
      std::ranges::count(commands, options.command[0]) == 0) {
    return UsageError(UnknownName("command", options.command[0], commands));
  }
  options.for_ranks.insert(options.for_ranks.end(), options.command.begin(),
                           options.command.end());
  return options;
}

std::string_view MpiOptions::Help() {
  return R"(Usage: moe_mpi -n RANKS [OPTION...] COMMAND [FLAG...]
       mpiexec ... moe_mpi [OPTION...] COMMAND [FLAG...]

Runs moe's commands run, train and bench with the experts divided among ranks.
`moe_mpi COMMAND --help` lists a command's flags.

  -n RANKS             start that many ranks on this machine
  --combine sums|rows  what comes back to a token: one sum from each rank, or a
                       row from each expert, which rounds as one process does
                       (default: rows for run, otherwise sums)
  --place-by FILE      even out the ranks' work, by the load in a checkpoint or
                       in the output of run
  --time-limit S       seconds to wait for another rank (default: 600)
)";
}

}  // namespace moe::cli

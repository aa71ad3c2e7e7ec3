#include "tools/mpi/options.h"

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "moe/base/names.h"
#include "moe/base/status.h"
#include "tools/cli/parser.h"

namespace moe::cli {
namespace {

constexpr int kMostLocalRanks = 1024;

constexpr char kUsage[] =
    "moe_mpi -n RANKS [OPTION...] COMMAND [FLAG...]\n"
    "       mpiexec ... moe_mpi [OPTION...] COMMAND [FLAG...]";
constexpr char kDescription[] =
    "Runs moe's commands run, train and bench with the experts divided among "
    "ranks.\n`moe_mpi COMMAND --help` lists a command's flags.";

absl::Status SetCommand(MpiOptions& options, std::vector<std::string> command) {
  if (!command.empty() && command.front() == "help") {
    command.erase(command.begin());
    if (!command.empty()) command = {command.front(), "--help"};
  }
  const std::vector<std::string> names = {"bench", "run", "train"};
  if (!command.empty() && std::ranges::count(names, command.front()) == 0)
    return UsageError(UnknownName("command", command.front(), names));
  options.command = command;
  options.for_ranks.insert(options.for_ranks.end(), command.begin(),
                           command.end());
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<MpiOptions> MpiOptions::Parse(
    std::span<const std::string> arguments) {
  MpiOptions options;
  std::optional<int64_t> ranks;
  std::string combine;
  std::optional<double> seconds = options.time_limit_seconds;
  Parser parser(kUsage, kDescription);
  parser.Add("-n", &ranks, "RANKS",
             "the number of ranks to start on this machine");
  parser.Add(
      "--combine", &combine, "sums|rows",
      "what comes back to a token: one sum from each rank, or a row from "
      "each expert, which rounds as one process does (default: rows for "
      "run, otherwise sums)");
  parser.Add("--place-by", &options.place_by, "FILE",
             "even out the ranks' work, by the load in a checkpoint or in the "
             "output of run");
  parser.Add("--time-limit", &seconds, "S",
             "the seconds to wait for another rank (default: 600)");
  parser.StopAtOperand();
  MOE_ASSIGN_OR_RETURN(const auto command, parser.Parse(arguments));
  options.help = parser.Help();
  if (!command) return options;

  if (ranks) MOE_RETURN_IF_ERROR(CheckRange("-n", *ranks, 1, kMostLocalRanks));
  options.local_ranks = static_cast<int>(ranks.value_or(0));
  if (!(*seconds > 0)) {
    return UsageError(
        absl::StrCat("--time-limit is ", *seconds, ", but must be above 0"));
  }
  options.time_limit_seconds = *seconds;
  options.for_ranks = {absl::StrCat("--time-limit=", *seconds)};
  if (!combine.empty()) {
    if (combine != "rows" && combine != "sums") {
      return UsageError(absl::StrCat("--combine is \"", combine,
                                     "\", but must be sums or rows"));
    }
    options.combine = combine == "rows" ? Combine::kRows : Combine::kSums;
    options.for_ranks.push_back("--combine=" + combine);
  }
  if (!options.place_by.empty())
    options.for_ranks.push_back("--place-by=" + options.place_by);
  MOE_RETURN_IF_ERROR(SetCommand(options, *command));
  return options;
}

}  // namespace moe::cli

// The options of moe_mpi, which come before the subcommand.

#ifndef TOOLS_MPI_OPTIONS_H_
#define TOOLS_MPI_OPTIONS_H_

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "moe/parallel/partition.h"

namespace moe::cli {

struct MpiOptions {
  // Errors are usage errors.
  static absl::StatusOr<MpiOptions> Parse(
      std::span<const std::string> arguments);

  int local_ranks = 0;  // To start; 0 if this process is a rank itself.
  double time_limit_seconds = 600;
  std::optional<Combine> combine;
  std::string place_by;

  std::string help;
  std::vector<std::string> command;    // Its name and flags. Empty for help.
  std::vector<std::string> for_ranks;  // All the arguments but -n.
};

}  // namespace moe::cli

#endif  // TOOLS_MPI_OPTIONS_H_

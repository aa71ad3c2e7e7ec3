// The ranks that a subcommand runs on. The plain command has none; moe_mpi
// fills this in before it calls Main.

#ifndef TOOLS_CLI_JOB_H_
#define TOOLS_CLI_JOB_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "moe/parallel/partition.h"

namespace moe::cli {

struct Job {
  static Job& Current();

  // It alone reads tokens from files, writes files and prints.
  bool is_first_rank() const { return ranks == nullptr || ranks->rank() == 0; }

  // For the layer of that index, whose router has so many `choices`.
  absl::StatusOr<Parallelism> Divide(int64_t layer, int64_t choices,
                                     Combine fallback = Combine::kSums) const;

  std::shared_ptr<Ranks> ranks;
  int threads = 0;  // What a config's 0 stands for: this rank's share.
  std::optional<Combine> combine;
  std::string place_by;  // A checkpoint, or what `run` wrote.
};

// A line on how evenly the ranks share `load`; nothing for a null `partition`.
std::string RankLoadText(const Partition* partition,
                         std::span<const int64_t> load);

}  // namespace moe::cli

#endif  // TOOLS_CLI_JOB_H_

// `moe compare --set KEY=A,B`: a candidate for each value of a setting.

#ifndef TOOLS_CLI_SWEEP_H_
#define TOOLS_CLI_SWEEP_H_

#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "tools/training/comparison.h"

namespace moe::cli {

// `words` are the flags' values, split at their commas. A key is a path in the
// config, a router's option, or a flag of the optimizer or the losses, which
// changes `training`. Several keys give every combination. A candidate that
// takes none of a key's values stays as it is, if another takes them all.
absl::StatusOr<std::vector<Candidate>> Sweep(std::vector<Candidate> candidates,
                                             std::span<const std::string> words,
                                             const TrainerOptions& training);

}  // namespace moe::cli

#endif  // TOOLS_CLI_SWEEP_H_

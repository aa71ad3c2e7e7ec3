// The flags that `moe train` and `moe compare` share.

#ifndef TOOLS_CLI_TRAINING_FLAGS_H_
#define TOOLS_CLI_TRAINING_FLAGS_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/flags/declare.h"
#include "absl/flags/flag.h"
#include "absl/status/statusor.h"
#include "tools/cli/command.h"
#include "tools/training/corpus.h"
#include "tools/training/training_run.h"

ABSL_DECLARE_FLAG(std::string, text);
ABSL_DECLARE_FLAG(std::optional<int64_t>, steps);

namespace moe::cli {

inline constexpr int64_t kMostSteps = 1'000'000'000'000;

// `own`, then --text and the flags of WithTrainingFlags.
std::vector<Flag> TrainingFlags(std::vector<Flag> own);

// Applies the flags that were given: --seed, --layers, --batch and those of the
// optimizer and the auxiliary losses.
absl::StatusOr<RunSettings> WithTrainingFlags(RunSettings settings);

// The value of a flag that is from 1 to `most`, or `fallback`.
absl::StatusOr<int64_t> CountFlag(
    const absl::Flag<std::optional<int64_t>>& flag, int64_t fallback,
    int64_t most);

// The file at `path`, or the synthetic text if that is empty.
absl::StatusOr<Corpus> OpenCorpus(const std::string& path);

}  // namespace moe::cli

#endif  // TOOLS_CLI_TRAINING_FLAGS_H_

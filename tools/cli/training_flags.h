// The flags that `moe train` and `moe compare` share.

#ifndef TOOLS_CLI_TRAINING_FLAGS_H_
#define TOOLS_CLI_TRAINING_FLAGS_H_

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "tools/cli/command.h"
#include "tools/training/corpus.h"
#include "tools/training/training_run.h"

namespace moe::cli {

inline constexpr int64_t kMostSteps = 1'000'000'000'000;

// They have no defaults of their own, so that a resumed run keeps its values.
struct TrainingFlags {
  // All but --steps, which each subcommand explains in its own way.
  void AddTo(Parser& parser);

  // Applies the flags that were given: --seed, --layers, --batch and those of
  // the optimizer and the auxiliary losses.
  absl::StatusOr<RunSettings> Apply(RunSettings settings) const;

  std::string text;
  std::optional<int64_t> steps;
  std::optional<int64_t> layers;
  std::optional<int64_t> batch;
  std::optional<int64_t> seed;
  std::optional<double> learning_rate;
  std::optional<double> weight_decay;
  std::optional<double> clip;
  std::optional<double> balance_loss;
  std::optional<double> sequence_balance_loss;
  std::optional<double> z_loss;
};

// The member that a flag such as "--z-loss" sets, or null.
double* TrainingOption(TrainerOptions& options, std::string_view flag);

// The value of a flag that is from 1 to `most`, or `fallback`.
absl::StatusOr<int64_t> CountFlag(std::string_view flag,
                                  std::optional<int64_t> value,
                                  int64_t fallback, int64_t most);

// The file at `path`, or the synthetic text if that is empty.
absl::StatusOr<Corpus> OpenCorpus(const std::string& path);

}  // namespace moe::cli

#endif  // TOOLS_CLI_TRAINING_FLAGS_H_

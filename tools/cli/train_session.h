// What `moe train` works on: a run, its text and its goal, from the flags alone
// or from a checkpoint.

#ifndef TOOLS_CLI_TRAIN_SESSION_H_
#define TOOLS_CLI_TRAIN_SESSION_H_

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "moe/base/context.h"
#include "tools/cli/layer_flags.h"
#include "tools/cli/training_flags.h"
#include "tools/training/corpus.h"
#include "tools/training/training_run.h"

namespace moe::cli {

struct SessionFlags {
  TrainingFlags training;
  LayerFlags layer;
};

struct TrainSession {
  static absl::StatusOr<TrainSession> Start(const SessionFlags& flags);
  // Flags may change the text, the goal and the tuning, but not the model.
  static absl::StatusOr<TrainSession> Resume(const SessionFlags& flags,
                                             const std::string& path);

  absl::Status Save(const std::string& path);

  Context context;
  Corpus corpus;
  std::string checksum;  // Of the text, as it was at the start.
  TrainingRun run;
  int64_t last_step;
};

}  // namespace moe::cli

#endif  // TOOLS_CLI_TRAIN_SESSION_H_

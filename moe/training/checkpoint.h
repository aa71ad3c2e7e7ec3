// Saves and restores training between steps, so that resuming gives the same
// bits as never stopping. A checkpoint is a LayerFile, which also holds each
// trainer's options, moments, master weights, counters and load statistics.
// Gradients are not saved. docs/training.md gives the layout.
//
// A file appears whole or not at all, and state that is not finite is refused,
// so neither a kill, a full disk nor a diverged run costs the last checkpoint.
//
// Ranks make these calls together. They write the file that one process would,
// and any number of ranks can resume from any checkpoint.

#ifndef MOE_TRAINING_CHECKPOINT_H_
#define MOE_TRAINING_CHECKPOINT_H_

#include <cstdint>
#include <filesystem>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "json/value.h"
#include "moe/base/context.h"
#include "moe/config/config.h"
#include "moe/io/gathering_writer.h"
#include "moe/io/layer_file.h"
#include "moe/training/adamw.h"
#include "moe/training/trainer.h"

namespace moe {

absl::Status SaveCheckpoint(Context& context, const Trainer& trainer,
                            const std::filesystem::path& path);
// A file does not say which backend wrote it.
absl::StatusOr<Trainer> LoadCheckpoint(Context& context,
                                       const std::filesystem::path& path,
                                       const BackendConfig& backend = {},
                                       const Parallelism& parallelism = {});

// For a whole model. What is added is borrowed until Write() returns.
class CheckpointWriter {
 public:
  explicit CheckpointWriter(Context& context) : context_(context) {}

  // As the next layer, counting from 0.
  void AddTrainer(const Trainer& trainer);
  // Parameters outside the MoE layers: the values and the state of those that
  // `optimizer` trains.
  void AddOptimizer(const std::string& name, const AdamW& optimizer);
  // Whatever else the caller needs to resume.
  void SetNotes(const Json::Value& notes);

  absl::Status Write(const std::filesystem::path& path) const;

 private:
  void AddStates(const std::string& prefix, const AdamW& optimizer,
                 const Partition* partition);

  Context& context_;
  GatheringWriter writer_;
  int64_t layers_ = 0;
  absl::Status status_;
};

// Errors name the file.
class CheckpointReader {
 public:
  static absl::StatusOr<CheckpointReader> Open(
      const std::filesystem::path& path);

  int64_t layers() const { return std::ssize(file_.Layers()); }
  absl::StatusOr<Trainer> LoadTrainer(
      Context& context, int64_t index, const BackendConfig& backend = {},
      const Parallelism& parallelism = {}) const;
  // The tokens that each expert of a layer has had, to place the experts by.
  absl::StatusOr<Load> LifetimeLoad(int64_t index) const;
  // Into a new optimizer, of parameters with the same names and shapes.
  absl::Status LoadOptimizer(Context& context, const std::string& name,
                             AdamW& optimizer) const;
  // Null if there are none.
  absl::StatusOr<Json::Value> Notes() const;

 private:
  explicit CheckpointReader(LayerFile file) : file_(std::move(file)) {}

  absl::StatusOr<Trainer> ReadTrainer(Context& context, int64_t index,
                                      const BackendConfig& backend,
                                      const Parallelism& parallelism) const;

  LayerFile file_;
};

}  // namespace moe

#endif  // MOE_TRAINING_CHECKPOINT_H_

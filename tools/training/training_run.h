// A byte model in training: its settings, its schedule and its checkpoint.
// What a step does depends on its number but not on how many are to follow, so
// a run that is saved, resumed or extended has the same bits as one long run.

#ifndef TOOLS_TRAINING_TRAINING_RUN_H_
#define TOOLS_TRAINING_TRAINING_RUN_H_

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "moe/base/context.h"
#include "moe/config/config.h"
#include "moe/training/checkpoint.h"
#include "moe/training/load_statistics.h"
#include "moe/training/trainer.h"
#include "tools/training/byte_model.h"
#include "tools/training/corpus.h"

namespace moe {

// The layer that is trained unless the user brings a config.
LayerConfig SmallLayerConfig(std::string_view router);

struct RunSettings {
  static constexpr int64_t kMostLayers = 256;
  static constexpr int64_t kMostSequences = 1 << 15;

  // Its seed also picks the order of the data.
  LayerConfig layer;
  int64_t layers = 2;
  int64_t sequences = 16;  // In a batch.
  // The learning rate is the schedule's peak, and clipping spans the model.
  TrainerOptions training = {.adamw = {.learning_rate = 0.01, .beta2 = 0.99},
                             .max_gradient_norm = 1};
};

// What some consecutive steps did.
struct Interval {
  double MeanLoss() const { return loss_sum / static_cast<double>(steps); }
  // Of the least even layer.
  double LoadRatio() const;

  int64_t steps = 0;
  double loss_sum = 0;
  std::vector<Load> loads;  // One for each layer.
};

class TrainingRun {
 public:
  // `parallelism` is empty, or says how to divide each layer among ranks.
  static absl::StatusOr<TrainingRun> Create(
      Context& context, const RunSettings& settings,
      std::span<const Parallelism> parallelism = {});

  // A checkpoint holds all the settings but the backend and `sequences`.
  void AddTo(CheckpointWriter& checkpoint) const;
  static absl::StatusOr<TrainingRun> Resume(
      Context& context, const CheckpointReader& checkpoint,
      const BackendConfig& backend,
      std::span<const Parallelism> parallelism = {});

  // Takes one step and adds it to `interval`. This and HeldOutLoss return an
  // OutOfRange error if training has diverged.
  absl::Status Step(Context& context, const Corpus& corpus, Interval& interval);
  absl::StatusOr<double> HeldOutLoss(Context& context, const Corpus& corpus);
  // The same on a fixed sample of the training part.
  absl::StatusOr<double> TrainingLoss(Context& context, const Corpus& corpus);

  int64_t steps() const { return model_.layers().front().progress().steps; }
  int64_t tokens_per_step() const {
    return settings_.sequences * TextBatch::kSequenceLength;
  }
  const RunSettings& settings() const { return settings_; }
  // Takes effect from the next step.
  absl::Status Retune(const TrainerOptions& training, int64_t sequences);
  const ByteModel& model() const { return model_; }

 private:
  TrainingRun(RunSettings settings, ByteModel model);

  static absl::StatusOr<TrainingRun> Around(Context& context,
                                            const RunSettings& settings,
                                            std::vector<Trainer> layers);

  absl::StatusOr<double> MeanLoss(Context& context,
                                  std::span<const TextBatch> batches,
                                  std::string_view name);

  RunSettings settings_;
  ByteModel model_;
};

}  // namespace moe

#endif  // TOOLS_TRAINING_TRAINING_RUN_H_

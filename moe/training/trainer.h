// A layer with all that training it needs: gradients, AdamW, load statistics,
// auxiliary losses and the random counter. For one thread at a time.
//
//   MOE_ASSIGN_OR_RETURN(Trainer trainer, Trainer::Create(std::move(layer)));
//   MOE_RETURN_IF_ERROR(trainer.Forward(context, {.x = x}, y));
//   MOE_RETURN_IF_ERROR(trainer.Backward(context, grad_y, grad_x));
//   MOE_ASSIGN_OR_RETURN(StepReport report, trainer.Step(context));
//
// Several passes before a step add up. To evaluate, call layer().Forward().
//
// If the layer is divided among ranks, all make the same calls with tokens of
// their own. Gradients, norms, losses and loads are then those of all tokens.

#ifndef MOE_TRAINING_TRAINER_H_
#define MOE_TRAINING_TRAINER_H_

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "moe/base/context.h"
#include "moe/base/tensor.h"
#include "moe/layer/cache.h"
#include "moe/layer/layer.h"
#include "moe/training/adamw.h"
#include "moe/training/auxiliary_losses.h"
#include "moe/training/load_statistics.h"

namespace moe {

struct TrainerOptions {
  absl::Status Check() const;

  AdamWOptions adamw;
  // Clips this layer's gradients to this norm; 0 does not clip. To clip several
  // layers together, leave it 0 and call ClipByGlobalNorm before their steps.
  double max_gradient_norm = 0;
  AuxiliaryWeights auxiliary;
};

struct StepReport {
  // The largest load over the mean load, in the passes since the last step.
  double load_ratio = 1;
  // Before clipping. Absent without clipping.
  std::optional<double> gradient_norm;
};

// What a trainer has counted.
struct TrainerProgress {
  int64_t steps = 0;
  // The next forward pass's Batch::random_counter.
  uint64_t random_counter = 0;
};

struct NamedGradient {
  std::string_view name;
  Parameter* parameter;
  std::span<float> gradient;  // In the parameter's row-major shape.
};

class Trainer {
 public:
  // `frozen` names parameters as for AdamW::Create.
  static absl::StatusOr<Trainer> Create(MoELayer layer,
                                        const TrainerOptions& options = {},
                                        std::vector<std::string> frozen = {});

  // A forward pass in Mode::kTraining, with the next random counter, whose
  // load is counted. It fills `cache`, by default the trainer's own.
  absl::Status Forward(Context& context, Batch batch, Tensor y,
                       Cache* cache = nullptr);

  // For activation checkpointing: repeats the Forward of `batch` that filled
  // `original`, with the same noise, router state and residency. It counts
  // nothing, and does not write the router's next state.
  absl::Status Recompute(Context& context, Batch batch, const Cache& original,
                         Tensor y, Cache* cache = nullptr);

  // Writes `grad_x` if it is present, and adds to the gradients, those of the
  // auxiliary losses included.
  absl::Status Backward(Context& context, ConstTensor grad_y, Tensor grad_x,
                        const Cache* cache = nullptr);

  // Clips, takes an AdamW step, zeroes the gradients and updates the router's
  // bias. A gradient that is not finite is an OutOfRange error, after which
  // training can go on: the gradients and the load since the last step are
  // dropped, and nothing else changes.
  absl::StatusOr<StepReport> Step(Context& context) {
    return Step(context, options_);
  }
  // With a changed copy of options() for this step alone, such as one with a
  // scheduled learning rate. Its auxiliary weights go unused.
  absl::StatusOr<StepReport> Step(Context& context,
                                  const TrainerOptions& options);

  // The last part of Step, for use with an outside optimizer. Returns the load
  // ratio. Freezing "router" as a whole also holds its bias and other buffers.
  absl::StatusOr<double> UpdateRouter();
  void ZeroGradients() { optimizer_.ZeroGradients(); }

  // Replaces the frozen names, and zeroes the gradients. A parameter that
  // becomes frozen forgets its moments.
  absl::Status SetFrozen(std::vector<std::string> frozen);
  const std::vector<std::string>& frozen() const { return frozen_; }

  // Every parameter that is trained.
  std::vector<NamedGradient> NamedGradients();
  // Empty for a frozen parameter or a buffer.
  absl::StatusOr<std::span<float>> GradientOf(std::string_view name);

  // The trainer's own cache.
  const Cache& last_cache() const { return cache_; }
  // Of the last Forward.
  const Load& last_load() const { return last_load_; }
  // Of the last Backward.
  const AuxiliaryLosses& last_losses() const { return last_losses_; }

  MoELayer& layer() { return layer_; }
  const MoELayer& layer() const { return layer_; }
  AdamW& optimizer() { return optimizer_; }
  const AdamW& optimizer() const { return optimizer_; }
  LoadStatistics& load() { return load_; }
  const LoadStatistics& load() const { return load_; }
  TrainerProgress& progress() { return progress_; }
  const TrainerProgress& progress() const { return progress_; }
  // May be changed at any time.
  TrainerOptions& options() { return options_; }
  const TrainerOptions& options() const { return options_; }

 private:
  Trainer(MoELayer layer, AdamW optimizer);

  // Tells the other ranks, if any, of an error.
  absl::Status Report(const absl::Status& status) const;

  absl::StatusOr<StepReport> StepHere(Context& context,
                                      const TrainerOptions& options);

  MoELayer layer_;
  AdamW optimizer_;
  LoadStatistics load_;
  TrainerOptions options_;
  std::vector<std::string> frozen_;
  TrainerProgress progress_;
  Cache cache_;
  Load last_load_;
  AuxiliaryLosses last_losses_;
};

}  // namespace moe

#endif  // MOE_TRAINING_TRAINER_H_

#include "tools/training/training_run.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "moe/base/memory.h"
#include "moe/base/status.h"
#include "moe/plugin/backend.h"

namespace moe {
namespace {

constexpr const char* kEndsName = "bytes";

Parallelism OfLayer(std::span<const Parallelism> all, int64_t layer) {
  return all.empty() ? Parallelism() : all[layer];
}

// Rises to 1, then falls with the square root of the step, which counts from 1.
double Schedule(int64_t step) {
  constexpr double kWarmUpSteps = 40;
  const double warmed = static_cast<double>(step) / kWarmUpSteps;
  return std::min(warmed, 1 / std::sqrt(warmed));
}

absl::Status Diverged(int64_t step, std::string_view problem) {
  return absl::OutOfRangeError(
      absl::StrCat("training diverged at step ", step, ": ", problem));
}

// Weights can be ruined long before anything overflows.
absl::Status CheckLoss(int64_t step, std::string_view name, double loss) {
  constexpr double kRuinousLoss = 100;  // Guessing blindly costs 5.5 nats.
  if (loss < kRuinousLoss) return absl::OkStatus();
  return Diverged(step, std::isfinite(loss)
                            ? absl::StrCat("the ", name, " is ", loss)
                            : absl::StrCat("the ", name, " is not finite"));
}

absl::Status CheckRoomFor(const RunSettings& settings, const Ranks* ranks) {
  MOE_ASSIGN_OR_RETURN(const LayerSummary layer,
                       MoELayer::Describe(settings.layer));
  MOE_ASSIGN_OR_RETURN(const auto backend, NewBackend(settings.layer.backend));
  MOE_ASSIGN_OR_RETURN(const Device* device, backend->OpenDevice());
  // A device says by itself when it is full.
  if (device != nullptr) return absl::OkStatus();
  // Weights, gradients and two moments, all in f32.
  constexpr double kLeastBytesPerParameter = 16;
  return CheckMemory("training this model",
                     kLeastBytesPerParameter * layer.total_parameters *
                         settings.layers /
                         (ranks == nullptr ? 1 : ranks->size()));
}

}  // namespace

LayerConfig SmallLayerConfig(std::string_view router) {
  LayerConfig config;
  config.d_model = 64;
  config.router.type = router;
  config.router.top_k = 4;
  config.experts.count = 16;
  config.experts.hidden = 32;
  config.shared_experts.count = 1;
  // Its own default is no limit, which would repeat another router.
  if (router == "node_limited") {
    config.router.options["node_groups"] = 4;
    config.router.options["max_nodes_per_token"] = 2;
  }
  return config;
}

double Interval::LoadRatio() const {
  double ratio = 1;
  for (const Load& load : loads) ratio = std::max(ratio, load.Ratio());
  return ratio;
}

TrainingRun::TrainingRun(RunSettings settings, ByteModel model)
    : settings_(std::move(settings)), model_(std::move(model)) {}

absl::StatusOr<TrainingRun> TrainingRun::Around(Context& context,
                                                const RunSettings& settings,
                                                std::vector<Trainer> layers) {
  MOE_ASSIGN_OR_RETURN(ByteModel model,
                       ByteModel::Create(context, std::move(layers),
                                         RandomKey(settings.layer.seed)));
  TrainingRun run(settings, std::move(model));
  MOE_RETURN_IF_ERROR(run.Retune(settings.training, settings.sequences));
  return run;
}

absl::StatusOr<TrainingRun> TrainingRun::Create(
    Context& context, const RunSettings& settings,
    std::span<const Parallelism> parallelism) {
  MOE_RETURN_IF_ERROR(
      CheckRoomFor(settings, OfLayer(parallelism, 0).ranks.get()));
  std::vector<Trainer> layers;
  LayerConfig config = settings.layer;
  for (int64_t i = 0; i < settings.layers; ++i) {
    MOE_ASSIGN_OR_RETURN(
        MoELayer layer,
        MoELayer::Create(context, config, OfLayer(parallelism, i)));
    MOE_ASSIGN_OR_RETURN(Trainer trainer, Trainer::Create(std::move(layer)));
    layers.push_back(std::move(trainer));
    // The first layer keeps the run's seed, and so a checkpoint has it.
    config.seed = static_cast<int64_t>(RandomKey(config.seed).Bits(0) >> 33);
  }
  return Around(context, settings, std::move(layers));
}

absl::Status TrainingRun::Retune(const TrainerOptions& training,
                                 int64_t sequences) {
  MOE_RETURN_IF_ERROR(training.Check());
  settings_.training = training;
  settings_.sequences = sequences;
  for (Trainer& trainer : model_.layers()) trainer.options() = training;
  return absl::OkStatus();
}

void TrainingRun::AddTo(CheckpointWriter& checkpoint) const {
  for (const Trainer& trainer : model_.layers()) checkpoint.AddTrainer(trainer);
  checkpoint.AddOptimizer(kEndsName, model_.optimizer());
}

absl::StatusOr<TrainingRun> TrainingRun::Resume(
    Context& context, const CheckpointReader& checkpoint,
    const BackendConfig& backend, std::span<const Parallelism> parallelism) {
  std::vector<Trainer> layers;
  for (int64_t i = 0; i < checkpoint.layers(); ++i) {
    MOE_ASSIGN_OR_RETURN(
        Trainer trainer,
        checkpoint.LoadTrainer(context, i, backend, OfLayer(parallelism, i)));
    layers.push_back(std::move(trainer));
  }
  const RunSettings settings = {.layer = layers.front().layer().config(),
                                .layers = checkpoint.layers(),
                                .training = layers.front().options()};
  MOE_ASSIGN_OR_RETURN(TrainingRun run,
                       Around(context, settings, std::move(layers)));
  MOE_RETURN_IF_ERROR(
      checkpoint.LoadOptimizer(context, kEndsName, run.model_.optimizer()));
  return run;
}

absl::Status TrainingRun::Step(Context& context, const Corpus& corpus,
                               Interval& interval) {
  const int64_t step = steps() + 1;
  const RandomKey key = RandomKey(settings_.layer.seed).Split("batches");
  MOE_ASSIGN_OR_RETURN(
      const TextBatch batch,
      corpus.TrainingBatch(key.Split(step), settings_.sequences));
  MOE_ASSIGN_OR_RETURN(const double loss,
                       model_.ForwardAndBackward(context, batch));
  MOE_RETURN_IF_ERROR(CheckLoss(step, "loss", loss));

  AdamWOptions adamw = settings_.training.adamw;
  adamw.learning_rate *= Schedule(step);
  const absl::Status stepped =
      model_.Step(context, adamw, settings_.training.max_gradient_norm);
  if (absl::IsOutOfRange(stepped)) return Diverged(step, stepped.message());
  MOE_RETURN_IF_ERROR(stepped);

  interval.loss_sum += loss;
  for (size_t i = 0; i < model_.layers().size(); ++i) {
    const Load& load = model_.layers()[i].last_load();
    if (interval.steps == 0) interval.loads.emplace_back(load.counts.size());
    interval.loads[i] += load;
  }
  ++interval.steps;
  return absl::OkStatus();
}

absl::StatusOr<double> TrainingRun::HeldOutLoss(Context& context,
                                                const Corpus& corpus) {
  MOE_ASSIGN_OR_RETURN(const std::vector<TextBatch> batches,
                       corpus.HeldOutBatches(settings_.sequences));
  return MeanLoss(context, batches, "held-out loss");
}

absl::StatusOr<double> TrainingRun::TrainingLoss(Context& context,
                                                 const Corpus& corpus) {
  constexpr int64_t kSequences = 128;
  std::vector<TextBatch> batches(CeilDiv(kSequences, settings_.sequences));
  for (size_t i = 0; i < batches.size(); ++i) {
    MOE_ASSIGN_OR_RETURN(
        batches[i], corpus.TrainingBatch(RandomKey(i), settings_.sequences));
  }
  return MeanLoss(context, batches, "loss");
}

absl::StatusOr<double> TrainingRun::MeanLoss(Context& context,
                                             std::span<const TextBatch> batches,
                                             std::string_view name) {
  double sum = 0;
  double tokens = 0;
  for (const TextBatch& batch : batches) {
    MOE_ASSIGN_OR_RETURN(const double loss, model_.Evaluate(context, batch));
    sum += loss * static_cast<double>(batch.tokens());
    tokens += static_cast<double>(batch.tokens());
  }
  MOE_RETURN_IF_ERROR(CheckLoss(steps(), name, sum / tokens));
  return sum / tokens;
}

}  // namespace moe

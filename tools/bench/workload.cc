#include "tools/bench/workload.h"

#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "moe/base/buffer.h"
#include "moe/base/memory.h"
#include "moe/base/status.h"
#include "moe/training/trainer.h"
#include "tools/bench/ceilings.h"
#include "tools/bench/parts.h"

namespace moe::bench {
namespace {

class Forward final : public Workload {
 public:
  Forward(std::vector<MoELayer> layers, const WorkloadOptions& options)
      : layers_(std::move(layers)),
        batches_(layers_[0], layers_[0].config().d_model, options),
        output_(options.most_tokens * layers_[0].config().d_model *
                SizeOf(DType::kF32)) {}

  absl::StatusOr<RunResult> Run(Context& context, int64_t tokens) override {
    const MoELayer& layer = layers_[runs_++ % layers_.size()];
    const Batch batch = batches_.Next(tokens);
    const Tensor y(output_.As<float>(), batch.x.rows, batch.x.cols);
    MOE_ASSIGN_OR_RETURN(RunResult result, Timed(layer, [&] {
                           return layer.Forward(context, batch, y, &cache_);
                         }));
    MOE_ASSIGN_OR_RETURN(const Load load, Load::OfAllRanks(layer, cache_));
    result.work = ForwardWork(layer, load);
    return result;
  }

 private:
  std::vector<MoELayer> layers_;
  Batches batches_;
  Buffer output_;
  Cache cache_{Cache::Keep::kRouting};
  size_t runs_ = 0;
};

class RouterOnly final : public Workload {
 public:
  RouterOnly(MoELayer layer, const WorkloadOptions& options)
      : layer_(std::move(layer)),
        logits_(layer_, layer_.routing_choices(), options) {}

  absl::StatusOr<RunResult> Run(Context& context, int64_t tokens) override {
    const Batch batch = logits_.Next(tokens);
    const Arena::Scope scope(context.scratch());
    MOE_ASSIGN_OR_RETURN(
        RunResult result, Timed(layer_, [&] {
          return layer_.RouteLogits(context, batch, batch.x, context.scratch())
              .status();
        }));
    result.work.bytes =
        static_cast<double>(tokens * batch.x.cols * SizeOf(DType::kF32));
    return result;
  }

 private:
  MoELayer layer_;
  Batches logits_;
};

// The optimizer's state is several times the weights, so one layer is enough.
class Training final : public Workload {
 public:
  Training(Trainer trainer, const WorkloadOptions& options)
      : trainer_(std::move(trainer)),
        step_(options.step),
        width_(trainer_.layer().config().d_model),
        batches_(trainer_.layer(), width_, options),
        grad_outputs_(trainer_.layer(), width_, {options.most_tokens}),
        result_(options.most_tokens * width_ * SizeOf(DType::kF32)) {
    trainer_.options().adamw.learning_rate = kLearningRate;
    grad_outputs_.Next(1);  // Out of step with the inputs.
  }

  absl::StatusOr<RunResult> Run(Context& context, int64_t tokens) override {
    const Batch batch = batches_.Next(tokens);
    const ConstTensor grad_y = grad_outputs_.Next(tokens).x;
    const Tensor rows(result_.As<float>(), batch.x.rows, width_);
    // A cache's size is its largest ever.
    if (std::exchange(last_tokens_, tokens) != tokens) cache_ = Cache();
    const auto step = [&] {
      MOE_RETURN_IF_ERROR(trainer_.Forward(context, batch, rows, &cache_));
      MOE_RETURN_IF_ERROR(trainer_.Backward(context, grad_y, rows, &cache_));
      if (step_) return trainer_.Step(context).status();
      trainer_.ZeroGradients();
      return absl::OkStatus();
    };
    MOE_ASSIGN_OR_RETURN(RunResult result, Timed(trainer_.layer(), step));
    result.work = TrainingWork(trainer_.layer(), trainer_.last_load(), step_);
    result.activation_bytes = cache_.bytes();
    return result;
  }

 private:
  Trainer trainer_;
  bool step_;
  int64_t width_;
  Batches batches_;
  Batches grad_outputs_;
  Buffer result_;
  Cache cache_;
  int64_t last_tokens_ = 0;
};

// Tells what the user asked for from what only the benchmark needs.
absl::Status CheckRoom(const MoELayer& layer, const WorkloadOptions& options,
                       int64_t floats_per_token, double for_training,
                       double for_copies) {
  if (const Ranks* ranks = RanksOf(layer.partition())) {
    for_training /= ranks->size();
    for_copies /= ranks->size();
  }
  const double batch = static_cast<double>(options.most_tokens) *
                       static_cast<double>(floats_per_token + 1) *
                       sizeof(float);
  MOE_RETURN_IF_ERROR(CheckMemory(
      absl::StrCat("a batch of ", options.most_tokens, " tokens"), batch));
  MOE_RETURN_IF_ERROR(CheckMemory("training the layer", batch + for_training));
  return Within(kForTiming,
                CheckMemory("the benchmark",
                            batch + for_training + for_copies + kBeyondCaches));
}

}  // namespace

absl::StatusOr<std::unique_ptr<Workload>> ForwardWorkload(
    MoELayer layer, const WorkloadOptions& options) {
  const int64_t bytes = layer.Summary().bytes;
  const int64_t copies = CopiesFor(layer, kBeyondCaches);
  MOE_RETURN_IF_ERROR(CheckRoom(layer, options, 2 * layer.config().d_model, 0,
                                (copies - 1) * bytes));
  MOE_ASSIGN_OR_RETURN(std::vector<MoELayer> layers,
                       WithCopies(std::move(layer), kBeyondCaches));
  return std::make_unique<Forward>(std::move(layers), options);
}

absl::StatusOr<std::unique_ptr<Workload>> TrainingWorkload(
    MoELayer layer, const WorkloadOptions& options) {
  const double gradient_and_moments = (options.step ? 3 : 1) * sizeof(float);
  MOE_RETURN_IF_ERROR(
      CheckRoom(layer, options, 3 * layer.config().d_model,
                gradient_and_moments * layer.Summary().total_parameters, 0));
  MOE_ASSIGN_OR_RETURN(Trainer trainer, Trainer::Create(std::move(layer)));
  return std::make_unique<Training>(std::move(trainer), options);
}

absl::StatusOr<std::unique_ptr<Workload>> RouterWorkload(
    MoELayer layer, const WorkloadOptions& options) {
  MOE_RETURN_IF_ERROR(CheckRoom(layer, options, layer.routing_choices(), 0, 0));
  return std::make_unique<RouterOnly>(std::move(layer), options);
}

}  // namespace moe::bench

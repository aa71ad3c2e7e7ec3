#include "tools/bench/workload.h"

#include <algorithm>
#include <cstdint>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "moe/base/buffer.h"
#include "moe/base/memory.h"
#include "moe/base/random.h"
#include "moe/base/status.h"
#include "moe/simd/rows.h"
#include "moe/training/trainer.h"
#include "tools/bench/ceilings.h"
#include "tools/bench/stopwatch.h"

namespace moe::bench {
namespace {

// A layer so small that this many fit in a cache is timed from the cache.
constexpr int64_t kMostCopies = 256;
constexpr char kForTiming[] =
    "the layer fits, but not the copies and the buffer that keep timings out "
    "of the caches";

// Makes a new batch for each run.
class Batches {
 public:
  Batches(const MoELayer& layer, int64_t width, const WorkloadOptions& options)
      : experts_(layer.routed_experts()),
        top_k_(layer.top_k()),
        width_(width),
        hot_share_(options.hot_share),
        ranks_(RanksOf(layer.partition())),
        values_(options.most_tokens * width * SizeOf(DType::kF32)),
        token_ids_(options.most_tokens) {}

  Batch Next(int64_t tokens) {
    RandomKey key(++made_);
    if (ranks_ != nullptr) {
      key = key.Split(ranks_->rank());
      tokens = ranks_->ShareOf(tokens);
    }
    FillRandom(key, 0, 1, std::span(values_.As<float>(), tokens * width_));
    for (int64_t t = 0; t < tokens; ++t)
      token_ids_[t] = static_cast<int32_t>(key.Bits(t) % 256);
    return {.x = {values_.As<float>(), tokens, width_},
            .token_ids = std::span(token_ids_).first(tokens),
            .random_counter = made_,
            .replay = hot_share_ > 0 ? SkewedRouting(key.Split("skew"), tokens)
                                     : nullptr};
  }

 private:
  const Routing* SkewedRouting(RandomKey key, int64_t tokens) {
    skewed_ = {};
    for (int64_t t = 0; t < tokens; ++t) {
      const auto start = static_cast<int64_t>(key.Split(t).Bits(0) % experts_);
      const bool has_first = start == 0 || start + top_k_ > experts_;
      const bool hot = key.Uniform(t) < hot_share_ && !has_first;
      for (int64_t k = 0; k < top_k_; ++k) {
        skewed_.experts.push_back(
            hot && k == 0 ? 0 : static_cast<int32_t>((start + k) % experts_));
      }
      skewed_.offsets.push_back(std::ssize(skewed_.experts));
    }
    replay_ = skewed_;
    return &replay_;
  }

  int64_t experts_;
  int64_t top_k_;
  int64_t width_;
  double hot_share_;
  const Ranks* ranks_;
  Buffer values_;
  std::vector<int32_t> token_ids_;
  uint64_t made_ = 0;
  OwnedRouting skewed_;
  Routing replay_;
};

// Times `body` from when all ranks are ready until all are done.
absl::StatusOr<RunResult> Timed(const MoELayer& layer,
                                absl::FunctionRef<absl::Status()> body) {
  Ranks* ranks = RanksOf(layer.partition());
  const auto meet = [&] {
    return ranks == nullptr ? absl::OkStatus() : ranks->Meet({"timing"});
  };
  const auto sent = [&] { return ranks == nullptr ? 0 : ranks->bytes_sent(); };
  const int64_t before = sent();
  // The second time, no rank has to wake up.
  MOE_RETURN_IF_ERROR(meet());
  MOE_RETURN_IF_ERROR(meet());
  const Stopwatch stopwatch;
  MOE_RETURN_IF_ERROR(body());
  MOE_RETURN_IF_ERROR(meet());
  RunResult result = {.seconds = stopwatch.Seconds(),
                      .sent_bytes = static_cast<double>(sent() - before)};
  MOE_RETURN_IF_ERROR(
      SumOverRanks(ranks, "the bytes sent", {&result.sent_bytes, 1}));
  return result;
}

// The router is left out, as is any expert that got no token.
Work ForwardWork(const MoELayer& layer, const Load& all) {
  const int64_t experts = layer.config().experts.count;
  std::vector<int64_t> load = all.counts;
  load.resize(experts);
  const int64_t touched = experts - std::ranges::count(load, 0);
  int64_t rows = 0;
  for (const int64_t count : load) rows += count;
  Work work;
  for (const ParameterSpec& spec : layer.Summary().parameters) {
    if (absl::StartsWith(spec.name, "router.")) continue;
    const int64_t parts = spec.per_expert ? experts : 1;
    const int64_t values =
        spec.size() / parts * (spec.per_expert ? rows : all.tokens);
    const int64_t bytes =
        spec.bytes() / parts * (spec.per_expert ? touched : 1);
    work.operations += 2 * static_cast<double>(values);
    work.bytes += static_cast<double>(bytes);
  }
  return work;
}

absl::StatusOr<MoELayer> CopyOf(const MoELayer& layer) {
  return MoELayer::Create(
      layer.config(),
      [&](Context& context, Parameter& parameter) -> absl::Status {
        MOE_ASSIGN_OR_RETURN(const Parameter* original,
                             layer.parameters().Find(parameter.spec().name));
        return parameter.WriteEncoded(
            context, [&](RowRange range, uint32_t* words, int /*worker*/) {
              original->ReadEncoded(range, words);
              return absl::OkStatus();
            });
      },
      layer.partition() == nullptr ? Parallelism()
                                   : layer.partition()->parallelism);
}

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
        logits_(layer_, layer_.routed_experts(), options) {}

  absl::StatusOr<RunResult> Run(Context& context, int64_t tokens) override {
    const Batch batch = logits_.Next(tokens);
    const Arena::Scope scope(context.scratch());
    MOE_ASSIGN_OR_RETURN(RunResult result, Timed(layer_, [&] {
                           return layer_.gate()
                               .Route(context, batch, batch.x,
                                      context.scratch())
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
        width_(trainer_.layer().config().d_model),
        batches_(trainer_.layer(), width_, options),
        grad_outputs_(trainer_.layer(), width_, {options.most_tokens}),
        result_(options.most_tokens * width_ * SizeOf(DType::kF32)) {
    // The gradient is noise: a real rate would let the routing drift.
    trainer_.options().adamw.learning_rate = 1e-5;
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
      return trainer_.Step(context).status();
    };
    MOE_ASSIGN_OR_RETURN(RunResult result, Timed(trainer_.layer(), step));

    // A step writes and reads the gradient, and reads and writes three arrays.
    constexpr int64_t kOptimizerBytes = 8 * SizeOf(DType::kF32);
    const Work forward = ForwardWork(trainer_.layer(), trainer_.last_load());
    const auto parameters =
        static_cast<double>(trainer_.layer().Summary().total_parameters);
    result.work = {3 * forward.operations,
                   2 * forward.bytes + kOptimizerBytes * parameters};
    result.activation_bytes = cache_.bytes();
    return result;
  }

 private:
  Trainer trainer_;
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
  const int64_t copies = std::min(CeilDiv(kBeyondCaches, bytes), kMostCopies);
  MOE_RETURN_IF_ERROR(CheckRoom(layer, options, 2 * layer.config().d_model, 0,
                                (copies - 1) * bytes));
  std::vector<MoELayer> layers;
  layers.push_back(std::move(layer));
  while (std::ssize(layers) < copies) {
    absl::StatusOr<MoELayer> copy = CopyOf(layers[0]);
    MOE_RETURN_IF_ERROR(Within(kForTiming, copy.status()));
    layers.push_back(*std::move(copy));
  }
  return std::make_unique<Forward>(std::move(layers), options);
}

absl::StatusOr<std::unique_ptr<Workload>> TrainingWorkload(
    MoELayer layer, const WorkloadOptions& options) {
  constexpr double kGradientAndMoments = 3 * sizeof(float);
  MOE_RETURN_IF_ERROR(
      CheckRoom(layer, options, 3 * layer.config().d_model,
                kGradientAndMoments * layer.Summary().total_parameters, 0));
  MOE_ASSIGN_OR_RETURN(Trainer trainer, Trainer::Create(std::move(layer)));
  return std::make_unique<Training>(std::move(trainer), options);
}

absl::StatusOr<std::unique_ptr<Workload>> RouterWorkload(
    MoELayer layer, const WorkloadOptions& options) {
  MOE_RETURN_IF_ERROR(CheckRoom(layer, options, layer.routed_experts(), 0, 0));
  return std::make_unique<RouterOnly>(std::move(layer), options);
}

}  // namespace moe::bench

#include "tools/bench/device_workload.h"

#include <algorithm>
#include <cstdint>
#include <deque>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "moe/base/memory.h"
#include "moe/base/status.h"
#include "moe/device/accelerator.h"
#include "moe/device/transfer.h"
#include "moe/plugin/backend.h"
#include "moe/training/trainer.h"
#include "tools/bench/parts.h"

namespace moe::bench {
namespace {

// Above this, starting the kernels takes a small part of their time.
constexpr int64_t kMostTokensInGraph = 512;

enum class Job : uint8_t { kForward, kBackward, kStep };

class OnDevice final : public Workload {
 public:
  OnDevice(std::vector<Trainer> copies, const WorkloadOptions& options, Job job,
           int64_t beyond_caches)
      : copies_(std::move(copies)),
        hot_share_(options.hot_share),
        job_(job),
        beyond_caches_(beyond_caches),
        type_(NewBackend(layer().config().backend)
                  .value()
                  ->ActivationType(layer().config().experts.weights)),
        recorder_(layer().device()->NewRecorder()) {
    if (job != Job::kBackward) return;
    for (Trainer& trainer : copies_) {
      for (const AdamWState& state : trainer.optimizer().states()) {
        const Parameter& parameter = state.parameter();
        const Buffer& memory = gradients_.emplace_back(
            parameter.spec().size() * SizeOf(DType::kF32), parameter.device());
        trainer.optimizer().gradients().Track(parameter, memory.As<float>());
      }
    }
  }

  absl::StatusOr<RunResult> Run(Context& context, int64_t tokens) override {
    context.set_stream(recorder_->stream());
    Context& side = context.On(layer().device());
    if (tokens != tokens_) MOE_RETURN_IF_ERROR(Prepare(side, tokens));
    MOE_ASSIGN_OR_RETURN(RunResult result,
                         TimeOnePass(side, [&] { return QueueAll(side); }));
    if (recorded_) {
      MOE_ASSIGN_OR_RETURN(const RunResult replayed, TimeOnePass(side, [&] {
                             recorder_->Replay();
                             return absl::OkStatus();
                           }));
      result.graph_seconds = replayed.seconds;
    }
    result.work = work_;
    if (job_ != Job::kForward) result.activation_bytes = cache_.bytes();
    return result;
  }

 private:
  struct Pass {
    Batches source;  // Has the batch's token ids and routing.
    Buffer x;
    Batch batch;
  };

  const MoELayer& layer() const { return copies_[0].layer(); }

  Tensor RowsIn(const Buffer& buffer, int64_t rows) const {
    const int64_t width = layer().config().d_model;
    return {buffer.As<void>(), type_, rows, width, width};
  }

  Buffer Uploaded(Context& side, ConstTensor values) const {
    Buffer copy(values.rows * values.cols * SizeOf(type_), side.device());
    CopyTensor(side, values, RowsIn(copy, values.rows));
    return copy;
  }

  // Enough that one wait is a small part of their time, that routes differ, and
  // that no pass finds its weights in a cache.
  int64_t PassesFor(int64_t tokens) const {
    const int64_t bytes = layer().Summary().bytes +
                          tokens * layer().config().d_model * SizeOf(type_);
    return std::max(
        std::clamp<int64_t>(2048 / tokens, 2, 32),
        std::min<int64_t>(std::ssize(copies_), CeilDiv(beyond_caches_, bytes)));
  }

  absl::Status Prepare(Context& side, int64_t tokens) {
    const int64_t width = layer().config().d_model;
    const int64_t passes = PassesFor(tokens);
    passes_.clear();
    MOE_RETURN_IF_ERROR(CheckMemory(
        absl::StrCat("a batch of ", tokens, " tokens"),
        static_cast<double>(passes * tokens) * sizeof(float) * (width + 1)));
    for (int64_t i = 0; i < passes; ++i) {
      Pass& pass = passes_.emplace_back(
          Pass{Batches(layer(), width, {tokens, hot_share_}, i)});
      pass.batch = pass.source.Next(tokens);
      pass.x = Uploaded(side, pass.batch.x);
      pass.batch.x = RowsIn(pass.x, pass.batch.x.rows);
    }
    result_ = Buffer(passes_[0].x.bytes(), side.device());
    cache_ = Cache();  // A cache's size is its largest ever.
    MOE_ASSIGN_OR_RETURN(const bool resident, CountWork(side));
    MOE_RETURN_IF_ERROR(QueueAll(side));
    tokens_ = tokens;
    recorded_ = resident && tokens <= kMostTokensInGraph && job_ != Job::kStep;
    if (!recorded_) return absl::OkStatus();
    side.stream()->Wait();
    absl::Status status;
    recorder_->Record([&] { status = QueueAll(side); });
    return status;
  }

  // Sets the mean work of the passes. Returns whether they need no host.
  absl::StatusOr<bool> CountWork(Context& side) {
    const auto passes = static_cast<double>(passes_.size());
    Cache cache(Cache::Keep::kRouting);
    work_ = {};
    for (const Pass& pass : passes_) {
      MOE_RETURN_IF_ERROR(layer().Route(side, pass.batch, cache));
      MOE_ASSIGN_OR_RETURN(const Load load, Load::OfAllRanks(layer(), cache));
      const Work work = job_ == Job::kForward
                            ? ForwardWork(layer(), load)
                            : TrainingWork(layer(), load, job_ == Job::kStep);
      work_.operations += work.operations / passes;
      work_.bytes += work.bytes / passes;
    }
    return cache.device_routing().slots > 0 && hot_share_ == 0 &&
           layer().partition() == nullptr;
  }

  absl::Status QueueAll(Context& side) {
    for (size_t i = 0; i < passes_.size(); ++i) {
      // Another pass's input serves as the output's gradient.
      MOE_RETURN_IF_ERROR(Queue(side.host(), copies_[i % copies_.size()],
                                passes_[i].batch,
                                passes_[(i + 1) % passes_.size()].batch.x));
    }
    return absl::OkStatus();
  }

  absl::Status Queue(Context& context, Trainer& trainer, const Batch& batch,
                     ConstTensor grad_y) {
    const MoELayer& layer = trainer.layer();
    const Tensor rows = RowsIn(result_, batch.x.rows);
    if (job_ == Job::kForward) return layer.Forward(context, batch, rows);
    if (job_ == Job::kStep) {
      MOE_RETURN_IF_ERROR(trainer.Forward(context, batch, rows, &cache_));
      MOE_RETURN_IF_ERROR(trainer.Backward(context, grad_y, rows, &cache_));
      return trainer.Step(context).status();
    }
    // The trainer's own Forward would wait, to count the load.
    trainer.ZeroGradients();
    MOE_RETURN_IF_ERROR(layer.Forward(context, batch, rows, &cache_));
    return trainer.Backward(context, grad_y, rows, &cache_);
  }

  absl::StatusOr<RunResult> TimeOnePass(
      Context& side, absl::FunctionRef<absl::Status()> queue_all) const {
    side.stream()->Wait();
    MOE_ASSIGN_OR_RETURN(RunResult result, Timed(layer(), [&] {
                           absl::Status status = queue_all();
                           side.stream()->Wait();
                           return status;
                         }));
    result.seconds /= static_cast<double>(passes_.size());
    result.sent_bytes /= static_cast<double>(passes_.size());
    return result;
  }

  std::vector<Buffer> gradients_;  // A graph writes only to memory of ours.
  std::vector<Trainer> copies_;
  double hot_share_;
  Job job_;
  int64_t beyond_caches_;
  DType type_;
  std::unique_ptr<Recorder> recorder_;
  int64_t tokens_ = 0;
  std::deque<Pass> passes_;  // They point into themselves.
  Buffer result_;
  Cache cache_;
  Work work_;
  bool recorded_ = false;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Workload>> DeviceWorkload(
    MoELayer layer, const WorkloadOptions& options, bool backward,
    int64_t beyond_caches) {
  const Job job = !backward      ? Job::kForward
                  : options.step ? Job::kStep
                                 : Job::kBackward;
  // Ranks must agree on the number of copies.
  auto bytes = static_cast<double>(beyond_caches);
  MOE_RETURN_IF_ERROR(
      SumOverRanks(RanksOf(layer.partition()), "the caches", {&bytes, 1}));
  beyond_caches = static_cast<int64_t>(bytes);
  std::vector<std::string> frozen;
  if (!backward) frozen = layer.parameters().TrainableNames();
  MOE_ASSIGN_OR_RETURN(std::vector<MoELayer> layers,
                       WithCopies(std::move(layer), beyond_caches));
  std::vector<Trainer> copies;
  for (MoELayer& copy : layers) {
    MOE_ASSIGN_OR_RETURN(
        Trainer trainer,
        Trainer::Create(std::move(copy),
                        {.adamw = {.learning_rate = kLearningRate}}, frozen));
    copies.push_back(std::move(trainer));
  }
  return std::make_unique<OnDevice>(std::move(copies), options, job,
                                    beyond_caches);
}

}  // namespace moe::bench

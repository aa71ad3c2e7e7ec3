// `moe train`: trains a byte model, shows how it goes, and saves it.

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <limits>
#include <optional>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "moe/base/status.h"
#include "moe/io/output_file.h"
#include "tools/bench/stopwatch.h"
#include "tools/cli/checkpoint_keeper.h"
#include "tools/cli/command.h"
#include "tools/cli/interrupt_watch.h"
#include "tools/cli/job.h"
#include "tools/cli/layer_flags.h"
#include "tools/cli/output_path.h"
#include "tools/cli/progress_bar.h"
#include "tools/cli/text.h"
#include "tools/cli/train_session.h"
#include "tools/cli/training_flags.h"

namespace moe::cli {
namespace {

constexpr int64_t kReports = 10;

struct TrainFlags : SessionFlags {
  void AddTo(Parser& parser) {
    parser.Add("--steps", &training.steps, "N",
               "the step to stop at, resumed ones included (default: 3000, or "
               "fewer for a short text)");
    parser.Add(
        "--save", &save, "FILE",
        "the new checkpoint to write (default: that of --resume, if any)");
    parser.Add(
        "--save-every", &save_every, "N",
        "the number of steps between saves (default: a tenth of the run)");
    parser.Add("--resume", &resume, "FILE", "the checkpoint to go on from");
    training.AddTo(parser);
    layer.AddConfigTo(parser);
  }

  std::string save;
  std::optional<int64_t> save_every;
  std::string resume;
};

// For the errors of a TrainingRun. A file that is too large is out of range
// too.
absl::Status WithAdvice(const absl::Status& status) {
  if (!absl::IsOutOfRange(status)) return status;
  return absl::OutOfRangeError(
      absl::StrCat(status.message(), "; try a lower --learning-rate"));
}

void PrintIntroduction(const TrainSession& session) {
  const RunSettings& settings = session.run.settings();
  const LayerConfig& layer = settings.layer;
  absl::PrintF(
      "Model   %d x (%s, %d of %d experts, width %d, %s): %s parameters\n",
      settings.layers, layer.router.type, layer.router.top_k,
      layer.routing_choices(), layer.d_model, layer.experts.weights.name(),
      CountText(session.run.model().TotalParameters()));
  absl::PrintF("Text    %s\n", Printable(session.corpus.description()));
  absl::PrintF("Steps   %d to %d, of %d tokens each\n\n",
               session.run.steps() + 1, session.last_step,
               session.run.tokens_per_step());
  absl::PrintF("%8s %15s %15s %12s\n", "step", "training loss", "held-out loss",
               "load ratio");
  std::fflush(stdout);
}

void PrintLifetimeLoad(const ByteModel& model) {
  int layer = 0;
  for (const Trainer& trainer : model.layers()) {
    const std::vector<int64_t>& load = trainer.load().lifetime().counts;
    absl::PrintF("\nLifetime load of layer %d\n%s%s", layer++, LoadChart(load),
                 RankLoadText(trainer.layer().partition(), load));
  }
}

class TrainingLoop {
 public:
  TrainingLoop(TrainSession& session, CheckpointKeeper& keeper)
      : session_(session),
        run_(session.run),
        keeper_(keeper),
        bar_("training", session.last_step) {}

  // For a run that is to replace the checkpoint that it resumed.
  absl::Status MeasureCheckpoint() {
    MOE_RETURN_IF_ERROR(Evaluate());
    return keeper_.Adopt(session_, held_out_loss_);
  }

  absl::Status Run(int64_t report_every, int64_t save_every) {
    while (run_.steps() < session_.last_step) {
      const absl::StatusOr<bool> interrupted =
          OnAnyRank(Job::Current().ranks.get(), "the start of a step",
                    watch_.interrupted());
      MOE_RETURN_IF_ERROR(WithLastSave(interrupted.status()));
      if (*interrupted) return SaveAndStop();
      MOE_RETURN_IF_ERROR(WithLastSave(Step(report_every, save_every)));
    }
    bar_.Clear();
    PrintLifetimeLoad(run_.model());
    PrintConclusion();
    return WithLastSave(WithAdvice(keeper_.CheckNotWorse()));
  }

 private:
  absl::Status Step(int64_t report_every, int64_t save_every) {
    MOE_RETURN_IF_ERROR(
        WithAdvice(run_.Step(session_.context, session_.corpus, interval_)));
    const int64_t step = run_.steps();
    bar_.Update(step, absl::StrFormat("step %d, loss %.3f", step,
                                      interval_.MeanLoss()));
    const bool last = step == session_.last_step;
    if (last || step % report_every == 0) MOE_RETURN_IF_ERROR(Report());
    if (!keeper_.has_file() || !(last || step % save_every == 0)) {
      return absl::OkStatus();
    }
    return Save();
  }

  // Once a step at most.
  absl::Status Evaluate() {
    if (std::exchange(evaluated_step_, run_.steps()) == run_.steps()) {
      return absl::OkStatus();
    }
    const absl::StatusOr<double> loss =
        run_.HeldOutLoss(session_.context, session_.corpus);
    MOE_RETURN_IF_ERROR(WithAdvice(loss.status()));
    held_out_loss_ = *loss;
    best_ = std::min(best_, {held_out_loss_, run_.steps()});
    return absl::OkStatus();
  }

  absl::Status Report() {
    MOE_RETURN_IF_ERROR(Evaluate());
    bar_.Clear();
    absl::PrintF("%8d %15.4f %15.4f %12.2f\n", run_.steps(),
                 interval_.MeanLoss(), held_out_loss_, interval_.LoadRatio());
    std::fflush(stdout);
    interval_ = {};
    return absl::OkStatus();
  }

  absl::Status Save() {
    // The last step may have ruined weights that are still finite.
    MOE_RETURN_IF_ERROR(Evaluate());
    bar_.Clear();
    return keeper_.Save(session_, held_out_loss_);
  }

  absl::Status SaveAndStop() {
    MOE_RETURN_IF_ERROR(WithLastSave(Save()));
    return absl::CancelledError(absl::StrCat(
        "interrupted; saved step ", run_.steps(),
        "; go on with: ", Job::Current().ranks == nullptr ? "moe" : "moe_mpi",
        " train --resume ", keeper_.newest()));
  }

  absl::Status WithLastSave(const absl::Status& status) const {
    if (status.ok()) return status;
    return {status.code(), absl::StrCat(status.message(), keeper_.Holdings())};
  }

  void PrintConclusion() const {
    constexpr double kClearlyWorse = 1.02;
    absl::PrintF("\nHeld-out loss %.4f nats a byte, after %.1f s.\n",
                 held_out_loss_, stopwatch_.Seconds());
    if (held_out_loss_ > kClearlyWorse * best_.first &&
        keeper_.CheckNotWorse().ok()) {
      absl::PrintF(
          "It was %.4f at step %d: more text or fewer --steps would do "
          "better.\n",
          best_.first, best_.second);
    }
    if (keeper_.has_file())
      absl::PrintF("Saved %s\n", Printable(keeper_.newest()));
  }

  const InterruptWatch watch_;
  const bench::Stopwatch stopwatch_;
  TrainSession& session_;
  TrainingRun& run_;
  CheckpointKeeper& keeper_;
  ProgressBar bar_;
  Interval interval_;
  double held_out_loss_ = 0;
  int64_t evaluated_step_ = -1;
  // The lowest held-out loss, and its step.
  std::pair<double, int64_t> best_ = {std::numeric_limits<double>::max(), 0};
};

// A run replaces the checkpoint that it resumed, and nothing else.
absl::Status CheckNewPath(const std::string& save,
                          const std::vector<std::string>& inputs) {
  MOE_RETURN_IF_ERROR(CheckOutputPath(save, Content::kLayers, inputs));
  std::error_code error;
  if (std::filesystem::file_size(save, error) == 0 || error)
    return absl::OkStatus();
  return UsageError(absl::StrCat("--save: ", save,
                                 " exists; choose another name, or delete it"));
}

absl::Status Train(const TrainFlags& flags, Operands /*operands*/) {
  const std::string& resume = flags.resume;
  const std::string& save = flags.save.empty() ? resume : flags.save;
  if (save.empty() && flags.save_every) {
    return UsageError("--save-every needs --save");
  }
  MOE_ASSIGN_OR_RETURN(CheckpointKeeper keeper, CheckpointKeeper::Create(save));
  MOE_ASSIGN_OR_RETURN(TrainSession session,
                       resume.empty() ? TrainSession::Start(flags)
                                      : TrainSession::Resume(flags, resume));
  if (session.run.steps() >= session.last_step) {
    absl::PrintF("%s is at step %d already; give more --steps to go on.\n",
                 Printable(resume), session.run.steps());
    return absl::OkStatus();
  }
  const int64_t tenth = CeilDiv(session.last_step, kReports);
  MOE_ASSIGN_OR_RETURN(
      const int64_t save_every,
      CountFlag("--save-every", flags.save_every, tenth, kMostSteps));
  const Job& job = Job::Current();
  std::error_code ignored;
  MOE_ASSIGN_OR_RETURN(
      const bool in_place,
      OnAnyRank(job.ranks.get(), "choosing the checkpoint",
                std::filesystem::equivalent(save, resume, ignored)));
  if (!save.empty() && job.is_first_rank()) {
    MOE_RETURN_IF_ERROR(in_place ? CheckWritable(save)
                                 : CheckNewPath(save, {session.corpus.path(),
                                                       flags.layer.config}));
  }
  TrainingLoop loop(session, keeper);
  if (in_place) MOE_RETURN_IF_ERROR(loop.MeasureCheckpoint());
  PrintIntroduction(session);
  return loop.Run(tenth, save_every);
}

}  // namespace

MOE_REGISTER_COMMAND({
    .name = "train",
    .summary = "trains a small stack of MoE layers to predict the next byte",
    .details = "Ctrl-C saves a checkpoint before it stops. A resumed run has "
               "the same bits\nas one that never stopped.",
    .bind = Bind<TrainFlags, Train>,
});

}  // namespace moe::cli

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

#include "absl/flags/flag.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "moe/base/status.h"
#include "moe/io/output_file.h"
#include "tools/bench/stopwatch.h"
#include "tools/cli/command.h"
#include "tools/cli/common_flags.h"
#include "tools/cli/interrupt_watch.h"
#include "tools/cli/job.h"
#include "tools/cli/output_path.h"
#include "tools/cli/progress_bar.h"
#include "tools/cli/text.h"
#include "tools/cli/train_session.h"
#include "tools/cli/training_flags.h"

ABSL_FLAG(std::string, save, "",
          "the new checkpoint to write (default: that of --resume, if any)");
ABSL_FLAG(std::optional<int64_t>, save_every, std::nullopt,
          "the number of steps between saves (default: a tenth of the run)");
ABSL_FLAG(std::string, resume, "", "the checkpoint to go on from");

namespace moe::cli {
namespace {

constexpr int64_t kReports = 10;

std::string UnusedCheckpointName(int64_t step) {
  std::string name = absl::StrCat("moe-train-", step, ".safetensors");
  for (int copy = 2; std::filesystem::exists(name); ++copy) {
    name = absl::StrCat("moe-train-", step, "-", copy, ".safetensors");
  }
  return name;
}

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
  // `path` is empty if there is no checkpoint to write.
  TrainingLoop(TrainSession& session, std::string path)
      : session_(session),
        run_(session.run),
        path_(std::move(path)),
        bar_("training", session.last_step) {}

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
    return absl::OkStatus();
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
    if (path_.empty() || !(last || step % save_every == 0)) {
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
    MOE_RETURN_IF_ERROR(session_.Save(path_));
    saved_step_ = run_.steps();
    return absl::OkStatus();
  }

  absl::Status SaveAndStop() {
    if (path_.empty()) path_ = UnusedCheckpointName(run_.steps());
    MOE_RETURN_IF_ERROR(WithLastSave(Save()));
    return absl::CancelledError(absl::StrCat(
        "interrupted; saved step ", run_.steps(),
        "; go on with: ", Job::Current().ranks == nullptr ? "moe" : "moe_mpi",
        " train --resume ", path_));
  }

  absl::Status WithLastSave(const absl::Status& status) const {
    if (status.ok()) return status;
    std::string message(status.message());
    if (saved_step_) {
      absl::StrAppend(&message, "; ", path_, " holds step ", *saved_step_);
    } else if (!path_.empty()) {
      absl::StrAppend(&message, "; ", path_, " was not touched");
    }
    return {status.code(), message};
  }

  void PrintConclusion() const {
    constexpr double kClearlyWorse = 1.02;
    absl::PrintF("\nHeld-out loss %.4f nats a byte, after %.1f s.\n",
                 held_out_loss_, stopwatch_.Seconds());
    if (held_out_loss_ > kClearlyWorse * best_.first) {
      absl::PrintF(
          "It was %.4f at step %d: more text or fewer --steps would do "
          "better.\n",
          best_.first, best_.second);
    }
    if (saved_step_) absl::PrintF("Saved %s\n", Printable(path_));
  }

  const InterruptWatch watch_;
  const bench::Stopwatch stopwatch_;
  TrainSession& session_;
  TrainingRun& run_;
  std::string path_;
  ProgressBar bar_;
  Interval interval_;
  double held_out_loss_ = 0;
  int64_t evaluated_step_ = -1;
  // The lowest held-out loss, and its step.
  std::pair<double, int64_t> best_ = {std::numeric_limits<double>::max(), 0};
  std::optional<int64_t> saved_step_;
};

// A run replaces the checkpoint that it resumed, and nothing else.
absl::Status CheckSavePath(const std::string& save, const std::string& resume,
                           const TrainSession& session) {
  std::error_code error;
  if (std::filesystem::equivalent(save, resume, error))
    return CheckWritable(save);
  MOE_RETURN_IF_ERROR(CheckOutputPath(
      save, {session.corpus.path(), absl::GetFlag(FLAGS_config)}));
  if (std::filesystem::file_size(save, error) == 0 || error)
    return absl::OkStatus();
  return UsageError(absl::StrCat("--save: ", save,
                                 " exists; choose another name, or delete it"));
}

absl::Status Train(const std::string& /*operand*/) {
  const std::string resume = absl::GetFlag(FLAGS_resume);
  std::string save = absl::GetFlag(FLAGS_save);
  if (save.empty()) save = resume;
  if (save.empty() && absl::GetFlag(FLAGS_save_every)) {
    return UsageError("--save-every needs --save");
  }
  MOE_ASSIGN_OR_RETURN(
      TrainSession session,
      resume.empty() ? TrainSession::Start() : TrainSession::Resume(resume));
  if (session.run.steps() >= session.last_step) {
    absl::PrintF("%s is at step %d already; give more --steps to go on.\n",
                 Printable(resume), session.run.steps());
    return absl::OkStatus();
  }
  const int64_t tenth = CeilDiv(session.last_step, kReports);
  MOE_ASSIGN_OR_RETURN(const int64_t save_every,
                       CountFlag(FLAGS_save_every, tenth, kMostSteps));
  if (!save.empty() && Job::Current().is_first_rank())
    MOE_RETURN_IF_ERROR(CheckSavePath(save, resume, session));
  TrainingLoop loop(session, save);
  PrintIntroduction(session);
  return loop.Run(tenth, save_every);
}

}  // namespace

MOE_REGISTER_COMMAND({
    .name = "train",
    .summary = "trains a small stack of MoE layers to predict the next byte",
    .details = "Ctrl-C saves a checkpoint before it stops. A resumed run has "
               "the same bits\nas one that never stopped.",
    .flags = ConfigFlags(
        TrainingFlags({{FLAGS_steps, "N",
                        "the step to stop at, resumed ones included (default: "
                        "3000, or fewer for a short text)"},
                       {FLAGS_save, "FILE"},
                       {FLAGS_save_every, "N"},
                       {FLAGS_resume, "FILE"}})),
    .run = Train,
});

}  // namespace moe::cli

#include "tools/cli/checkpoint_keeper.h"

#include <algorithm>
#include <filesystem>
#include <memory>
#include <string>
#include <system_error>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "moe/base/status.h"
#include "tools/cli/job.h"
#include "tools/cli/text.h"

namespace moe::cli {
namespace {

// In nats, on both texts: a model that learns its text by heart gets worse on
// the held-out one alone. From one step to the next, losses move by far less.
constexpr double kClearlyWorse = 0.2;

// Only the first rank writes, so the others' claims are names and no more.
std::unique_ptr<FileClaim> Unused(const std::string& path) {
  return Job::Current().is_first_rank() ? FileClaim::TakeUnused(path)
                                        : std::make_unique<FileClaim>(path);
}

absl::Status SaveTo(std::unique_ptr<FileClaim>& file, TrainSession& session) {
  if (Job::Current().is_first_rank() && file->Overwritten()) {
    const std::string lost = file->path();
    file = Unused(lost);
    absl::PrintF("Something else wrote %s; saving to %s instead.\n",
                 Printable(lost), Printable(file->path()));
  }
  MOE_RETURN_IF_ERROR(session.Save(file->path()));
  file->Wrote();
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<CheckpointKeeper> CheckpointKeeper::Create(
    const std::string& path) {
  CheckpointKeeper keeper;
  if (path.empty()) return keeper;
  keeper.file_ =
      Job::Current().is_first_rank() ? FileClaim::Take(path) : Unused(path);
  if (keeper.has_file()) return keeper;
  return UsageError(absl::StrCat("another run is saving to ", path,
                                 "; choose another name with --save"));
}

absl::Status CheckpointKeeper::Adopt(TrainSession& session,
                                     double held_out_loss) {
  MOE_ASSIGN_OR_RETURN(
      const double training,
      session.run.TrainingLoss(session.context, session.corpus));
  best_ = {training, held_out_loss};
  return absl::OkStatus();
}

absl::Status CheckpointKeeper::Save(TrainSession& session,
                                    double held_out_loss) {
  const int64_t step = session.run.steps();
  if (!has_file())
    file_ = Unused(absl::StrCat("moe-train-", step, ".safetensors"));
  MOE_ASSIGN_OR_RETURN(
      const double training,
      session.run.TrainingLoss(session.context, session.corpus));
  const Losses best = best_.value_or(Losses{training, held_out_loss});
  if (training > best.training + kClearlyWorse &&
      held_out_loss > best.held_out + kClearlyWorse) {
    if (spare_ == nullptr) spare_ = Unused(file_->path());
    MOE_RETURN_IF_ERROR(SaveTo(spare_, session));
    spare_step_ = step;
    return absl::OkStatus();
  }
  MOE_RETURN_IF_ERROR(SaveTo(file_, session));
  saved_step_ = step;
  best_ = {std::min(best.training, training),
           std::min(best.held_out, held_out_loss)};
  std::error_code ignored;
  if (spare_ != nullptr && Job::Current().is_first_rank() &&
      !spare_->Overwritten())
    std::filesystem::remove(spare_->path(), ignored);
  spare_ = nullptr;
  spare_step_ = 0;
  return absl::OkStatus();
}

absl::Status CheckpointKeeper::CheckNotWorse() const {
  if (spare_ == nullptr) return absl::OkStatus();
  return absl::OutOfRangeError(
      "training diverged: the model has become clearly worse");
}

std::string CheckpointKeeper::Holdings() const {
  if (!has_file()) return "";
  std::string text =
      saved_step_
          ? absl::StrCat("; ", file_->path(), " holds step ", *saved_step_)
          : absl::StrCat("; ", file_->path(), " was not touched");
  if (spare_step_ > 0)
    absl::StrAppend(&text, ", and ", spare_->path(), " holds step ",
                    spare_step_);
  return text;
}

}  // namespace moe::cli

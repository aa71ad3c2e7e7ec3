#include "tools/cli/training_flags.h"

#include <cmath>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "moe/base/status.h"

// These have no defaults of their own, so that a resumed run keeps its values.
ABSL_FLAG(std::string, text, "",
          "the file to learn, as bytes; its last tenth is held out (default: "
          "a seeded mixture of sources)");
ABSL_FLAG(std::optional<int64_t>, steps, std::nullopt, "the number of steps");
ABSL_FLAG(std::optional<int64_t>, layers, std::nullopt,
          "the number of MoE layers (default: 2)");
ABSL_FLAG(std::optional<int64_t>, batch, std::nullopt,
          "the number of sequences of 32 bytes in a step (default: 16)");
ABSL_FLAG(std::optional<int64_t>, seed, std::nullopt,
          "the seed of the weights and of the order of the data (default: 1)");
ABSL_FLAG(std::optional<double>, learning_rate, std::nullopt,
          "the peak learning rate (default: 0.01)");
ABSL_FLAG(std::optional<double>, weight_decay, std::nullopt,
          "AdamW's weight decay (default: 0.01)");
ABSL_FLAG(std::optional<double>, clip, std::nullopt,
          "the largest norm of the gradient; 0 for no limit (default: 1)");
ABSL_FLAG(std::optional<double>, balance_loss, std::nullopt,
          "the weight of the batch balance loss (default: 0)");
ABSL_FLAG(std::optional<double>, sequence_balance_loss, std::nullopt,
          "the weight of the sequence balance loss (default: 0)");
ABSL_FLAG(std::optional<double>, z_loss, std::nullopt,
          "the weight of the router's z-loss (default: 0)");

namespace moe::cli {
namespace {

template <typename T>
absl::Status Refuse(const absl::Flag<std::optional<T>>& flag,
                    std::string_view rule) {
  return UsageError(absl::StrCat(Spelling(absl::GetFlagReflectionHandle(flag)),
                                 " is ", *absl::GetFlag(flag), ", but must be ",
                                 rule));
}

}  // namespace

std::vector<Flag> TrainingFlags(std::vector<Flag> own) {
  own.insert(own.end(), {{FLAGS_text, "FILE"},
                         {FLAGS_layers, "N"},
                         {FLAGS_batch, "N"},
                         {FLAGS_seed, "N"},
                         {FLAGS_learning_rate, "X"},
                         {FLAGS_weight_decay, "X"},
                         {FLAGS_clip, "X"},
                         {FLAGS_balance_loss, "X"},
                         {FLAGS_sequence_balance_loss, "X"},
                         {FLAGS_z_loss, "X"}});
  return own;
}

absl::StatusOr<int64_t> CountFlag(
    const absl::Flag<std::optional<int64_t>>& flag, int64_t fallback,
    int64_t most) {
  const std::optional<int64_t> value = absl::GetFlag(flag);
  if (value) {
    MOE_RETURN_IF_ERROR(CheckRange(
        Spelling(absl::GetFlagReflectionHandle(flag)), *value, 1, most));
  }
  return value.value_or(fallback);
}

absl::StatusOr<RunSettings> WithTrainingFlags(RunSettings settings) {
  settings.layer.seed = absl::GetFlag(FLAGS_seed).value_or(settings.layer.seed);
  if (settings.layer.seed < 0) return Refuse(FLAGS_seed, "at least 0");
  MOE_ASSIGN_OR_RETURN(settings.layers, CountFlag(FLAGS_layers, settings.layers,
                                                  RunSettings::kMostLayers));
  MOE_ASSIGN_OR_RETURN(
      settings.sequences,
      CountFlag(FLAGS_batch, settings.sequences, RunSettings::kMostSequences));
  TrainerOptions& options = settings.training;
  for (const auto& [flag, value] :
       {std::pair(&FLAGS_learning_rate, &options.adamw.learning_rate),
        std::pair(&FLAGS_weight_decay, &options.adamw.weight_decay),
        std::pair(&FLAGS_clip, &options.max_gradient_norm),
        std::pair(&FLAGS_balance_loss, &options.auxiliary.batch_balance),
        std::pair(&FLAGS_sequence_balance_loss,
                  &options.auxiliary.sequence_balance),
        std::pair(&FLAGS_z_loss, &options.auxiliary.z)}) {
    const std::optional<double> given = absl::GetFlag(*flag);
    if (!given) continue;
    if (!std::isfinite(*given) || *given < 0) {
      return Refuse(*flag, "finite and at least 0");
    }
    *value = *given;
  }
  return settings;
}

absl::StatusOr<Corpus> OpenCorpus(const std::string& path) {
  if (path.empty()) return Corpus::Synthetic();
  return Corpus::FromFile(path);
}

}  // namespace moe::cli

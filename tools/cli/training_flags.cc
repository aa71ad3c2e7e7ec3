#include "tools/cli/training_flags.h"

#include <cmath>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"
#include "moe/base/status.h"

namespace moe::cli {

void TrainingFlags::AddTo(Parser& parser) {
  parser.Add(
      "--text", &text, "FILE",
      "the file to learn, as bytes; its last tenth is held out (default: "
      "a seeded mixture of sources)");
  parser.Add("--layers", &layers, "N", "the number of MoE layers (default: 2)");
  parser.Add("--batch", &batch, "N",
             "the number of sequences of 32 bytes in a step (default: 16)");
  parser.Add(
      "--seed", &seed, "N",
      "the seed of the weights and of the order of the data (default: 1)");
  parser.Add("--learning-rate", &learning_rate, "X",
             "the peak learning rate (default: 0.01)");
  parser.Add("--weight-decay", &weight_decay, "X",
             "AdamW's weight decay (default: 0.01)");
  parser.Add("--clip", &clip, "X",
             "the largest norm of the gradient; 0 for no limit (default: 1)");
  parser.Add("--balance-loss", &balance_loss, "X",
             "the weight of the batch balance loss (default: 0)");
  parser.Add("--sequence-balance-loss", &sequence_balance_loss, "X",
             "the weight of the sequence balance loss (default: 0)");
  parser.Add("--z-loss", &z_loss, "X",
             "the weight of the router's z-loss (default: 0)");
}

absl::StatusOr<RunSettings> TrainingFlags::Apply(RunSettings settings) const {
  settings.layer.seed = seed.value_or(settings.layer.seed);
  MOE_RETURN_IF_ERROR(CheckRange("--seed", settings.layer.seed, 0, INT64_MAX));
  MOE_ASSIGN_OR_RETURN(
      settings.layers,
      CountFlag("--layers", layers, settings.layers, RunSettings::kMostLayers));
  MOE_ASSIGN_OR_RETURN(settings.sequences,
                       CountFlag("--batch", batch, settings.sequences,
                                 RunSettings::kMostSequences));
  for (const auto& [flag, given] :
       {std::pair("--learning-rate", learning_rate),
        std::pair("--weight-decay", weight_decay), std::pair("--clip", clip),
        std::pair("--balance-loss", balance_loss),
        std::pair("--sequence-balance-loss", sequence_balance_loss),
        std::pair("--z-loss", z_loss)}) {
    if (!given) continue;
    if (!std::isfinite(*given) || *given < 0) {
      return UsageError(absl::StrCat(flag, " is ", *given,
                                     ", but must be finite and at least 0"));
    }
    *TrainingOption(settings.training, flag) = *given;
  }
  return settings;
}

double* TrainingOption(TrainerOptions& options, std::string_view flag) {
  for (const auto& [name, option] :
       {std::pair("--learning-rate", &options.adamw.learning_rate),
        std::pair("--weight-decay", &options.adamw.weight_decay),
        std::pair("--clip", &options.max_gradient_norm),
        std::pair("--balance-loss", &options.auxiliary.batch_balance),
        std::pair("--sequence-balance-loss",
                  &options.auxiliary.sequence_balance),
        std::pair("--z-loss", &options.auxiliary.z)}) {
    if (flag == name) return option;
  }
  return nullptr;
}

absl::StatusOr<int64_t> CountFlag(std::string_view flag,
                                  std::optional<int64_t> value,
                                  int64_t fallback, int64_t most) {
  if (value) MOE_RETURN_IF_ERROR(CheckRange(flag, *value, 1, most));
  return value.value_or(fallback);
}

absl::StatusOr<Corpus> OpenCorpus(const std::string& path) {
  if (path.empty()) return Corpus::Synthetic();
  return Corpus::FromFile(path);
}

}  // namespace moe::cli

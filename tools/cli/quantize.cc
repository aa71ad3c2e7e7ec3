// moe quantize: converts a model's MoE layers to another format, a few rows at
// a time, so that the model need not fit in memory.

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "absl/strings/str_format.h"
#include "moe/base/memory.h"
#include "moe/io/convert.h"
#include "moe/io/layer_file.h"
#include "moe/pretrained/open_model.h"
#include "tools/cli/command.h"
#include "tools/cli/layer_flags.h"
#include "tools/cli/output_path.h"
#include "tools/cli/progress_bar.h"
#include "tools/cli/text.h"

namespace moe::cli {
namespace {

struct QuantizeFlags {
  void AddTo(Parser& parser) {
    parser.Add("--weights", &layer.weights, "FORMAT",
               "the format to write, such as int8 or int4");
    parser.Add("--output", &output, "FILE", "the file to write");
    parser.Add("--model", &layer.model, "PATH", "another way to give MODEL");
    parser.Add("--layer", &layer.layer, "N",
               "the index of the one layer to write (default: all)");
    parser.Add("--threads", &layer.threads, "N",
               "the number of threads (default: all CPUs)");
  }

  std::string output;
  LayerFlags layer;
};

struct Outcome {
  void operator+=(const Outcome& other) {
    bytes_before += other.bytes_before;
    bytes_after += other.bytes_after;
    rounding += other.rounding;
  }

  int64_t bytes_before = 0;
  int64_t bytes_after = 0;
  Rounding rounding;
};

class Quantizer {
 public:
  absl::Status Add(int64_t index, const StoredLayer& layer,
                   const LayerConfig& config) {
    if (!context_) context_.emplace(config.backend.threads);
    Outcome& outcome = outcomes_[index];
    MOE_ASSIGN_OR_RETURN(
        const StoredLayer converted,
        Convert(layer, config, [this, &outcome](const Rounding& rounding) {
          const std::lock_guard lock(mutex_);
          outcome.rounding += rounding;
          if (bar_) bar_->Update(done_ += rounding.weights);
        }));
    for (const StoredParameter& after : converted.parameters) {
      const ParameterSpec& before = layer.Find(after.spec.name)->spec;
      outcome.bytes_before += before.bytes();
      outcome.bytes_after += after.spec.bytes();
      if (before.format != after.spec.format) weights_ += before.size();
    }
    AddLayer(writer_, *context_, index, converted);
    return absl::OkStatus();
  }

  absl::Status Write(const std::string& path) {
    bar_.emplace("quantizing", weights_);
    MOE_RETURN_IF_ERROR(writer_.Write(path));
    bar_.reset();
    absl::PrintF("%6s %10s %10s %12s\n", "layer", "before", "after",
                 "weight error");
    Outcome total;
    for (const auto& [index, outcome] : outcomes_) {
      Print(absl::StrCat(index), outcome);
      total += outcome;
    }
    if (outcomes_.size() > 1) Print("all", total);
    absl::PrintF("Wrote %s\n", Printable(path));
    return absl::OkStatus();
  }

 private:
  static void Print(const std::string& label, const Outcome& outcome) {
    absl::PrintF(
        "%6s %10s %10s %11.3f%%\n", label, BytesText(outcome.bytes_before),
        BytesText(outcome.bytes_after), 100 * outcome.rounding.RelativeError());
  }

  std::optional<Context> context_;
  SafetensorsWriter writer_;
  int64_t weights_ = 0;
  std::mutex mutex_;  // For what follows, during Write().
  std::map<int64_t, Outcome> outcomes_;
  std::optional<ProgressBar> bar_;
  int64_t done_ = 0;
};

absl::Status Quantize(const QuantizeFlags& flags, Operands operands) {
  MOE_ASSIGN_OR_RETURN(const LayerFlags chosen,
                       flags.layer.WithModel(operands));
  if (flags.output.empty())
    return UsageError("--output must name the file to write");
  if (chosen.weights.empty()) {
    return UsageError("--weights must name a format, such as int8 or int4");
  }
  MOE_ASSIGN_OR_RETURN(const std::unique_ptr<StoredModel> model,
                       OpenModel(chosen.model));
  MOE_RETURN_IF_ERROR(
      CheckOutputPath(flags.output, Content::kLayers, {}, chosen.model));
  Quantizer quantizer;
  for (const int64_t index : chosen.Indices(*model)) {
    MOE_ASSIGN_OR_RETURN(const StoredLayer layer, model->Layer(index));
    MOE_ASSIGN_OR_RETURN(const LayerConfig config, chosen.Apply(layer.config));
    MOE_RETURN_IF_ERROR(quantizer.Add(index, layer, config));
  }
  return quantizer.Write(flags.output);
}

MOE_REGISTER_COMMAND({
    .name = "quantize",
    .summary = "writes a model's MoE layers in another weight format",
    .details = "MODEL is a Hugging Face folder, or a file that moe wrote. The "
               "result opens with\n"
               "--model on any CPU. Routers and biases stay f32. The weight "
               "error is the root\n"
               "mean square of the change over that of the weights.",
    .operands = "MODEL",
    .most_operands = 1,
    .bind = Bind<QuantizeFlags, Quantize>,
});

}  // namespace
}  // namespace moe::cli

// moe quantize: converts a model's MoE layers to another format, a few rows at
// a time, so that the model need not fit in memory.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <system_error>
#include <vector>

#include "absl/strings/str_format.h"
#include "moe/base/memory.h"
#include "moe/io/convert.h"
#include "moe/io/layer_file.h"
#include "moe/pretrained/open_model.h"
#include "moe/pretrained/repack.h"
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
    parser.Add("--output", &output, "PATH",
               "the file of layers to write or, ending in /, the folder of the "
               "whole model");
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
  absl::StatusOr<StoredParameter> Add(int64_t layer,
                                      const StoredParameter& before,
                                      const Format& format) {
    Outcome& outcome = outcomes_[layer];
    MOE_ASSIGN_OR_RETURN(
        StoredParameter after,
        Convert(before, format, [this, &outcome](const Rounding& rounding) {
          const std::lock_guard lock(mutex_);
          outcome.rounding += rounding;
          if (bar_) bar_->Update(done_ += rounding.weights);
        }));
    outcome.bytes_before += before.spec.bytes();
    outcome.bytes_after += after.spec.bytes();
    if (before.spec.format != format) weights_ += before.spec.size();
    return after;
  }

  // `write` reads all that was added, and writes it to `path`.
  absl::Status Write(const std::string& path,
                     absl::FunctionRef<absl::Status()> write) {
    bar_.emplace("quantizing", weights_);
    MOE_RETURN_IF_ERROR(write());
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

  int64_t weights_ = 0;
  std::mutex mutex_;  // For what follows, during Write().
  std::map<int64_t, Outcome> outcomes_;
  std::optional<ProgressBar> bar_;
  int64_t done_ = 0;
};

// Gives `parameters` the formats that they have under `config`.
absl::Status ConvertAll(Quantizer& quantizer, int64_t layer,
                        const LayerConfig& config,
                        std::vector<StoredParameter>& parameters) {
  MOE_ASSIGN_OR_RETURN(const LayerSummary wanted, MoELayer::Describe(config));
  for (StoredParameter& parameter : parameters) {
    const auto spec = std::ranges::find(wanted.parameters, parameter.spec.name,
                                        &ParameterSpec::name);
    MOE_ASSIGN_OR_RETURN(parameter,
                         quantizer.Add(layer, parameter, spec->format));
  }
  return absl::OkStatus();
}

absl::Status WriteLayers(Context& context, const LayerFlags& flags,
                         const StoredModel& model, const std::string& path) {
  MOE_RETURN_IF_ERROR(CheckOutputPath(path, Content::kLayers, {}, flags.model));
  Quantizer quantizer;
  SafetensorsWriter writer;
  for (const int64_t index : flags.Indices(model)) {
    MOE_ASSIGN_OR_RETURN(StoredLayer layer, model.Layer(index));
    MOE_ASSIGN_OR_RETURN(layer.config, flags.Apply(layer.config));
    MOE_RETURN_IF_ERROR(
        ConvertAll(quantizer, index, layer.config, layer.parameters));
    AddLayer(writer, context, index, layer);
  }
  return quantizer.Write(path, [&] { return writer.Write(path); });
}

absl::Status WriteFolder(Context& context, const LayerFlags& flags,
                         const StoredModel& model, const std::string& path) {
  if (flags.layer) return UsageError("--layer is for a file, not a folder");
  MOE_ASSIGN_OR_RETURN(const auto weights,
                       ModelWeights::Open(FilesOfModel(flags.model).front()));
  MOE_ASSIGN_OR_RETURN(std::vector<RoutedExperts> experts, weights->Experts());
  const std::vector<int64_t> indices = model.Layers();
  Quantizer quantizer;
  for (size_t i = 0; i < experts.size(); ++i) {
    MOE_ASSIGN_OR_RETURN(const StoredLayer layer, model.Layer(indices[i]));
    MOE_ASSIGN_OR_RETURN(const LayerConfig config, flags.Apply(layer.config));
    MOE_RETURN_IF_ERROR(
        ConvertAll(quantizer, indices[i], config, experts[i].parameters));
  }
  return quantizer.Write(
      path, [&] { return Repack(context, flags.model, experts, path); });
}

absl::Status Quantize(const QuantizeFlags& flags, Operands operands) {
  MOE_ASSIGN_OR_RETURN(const LayerFlags chosen,
                       flags.layer.WithModel(operands));
  if (flags.output.empty())
    return UsageError("--output must name the file or the folder/ to write");
  if (chosen.weights.empty()) {
    return UsageError("--weights must name a format, such as int8 or int4");
  }
  MOE_ASSIGN_OR_RETURN(const std::unique_ptr<StoredModel> model,
                       OpenModel(chosen.model));
  MOE_ASSIGN_OR_RETURN(const StoredLayer first,
                       model->Layer(chosen.Indices(*model).front()));
  MOE_ASSIGN_OR_RETURN(const LayerConfig config, chosen.Apply(first.config));
  Context context(config.backend.threads);
  std::error_code ignored;
  const bool folder = flags.output.ends_with('/') ||
                      std::filesystem::is_directory(flags.output, ignored);
  return (folder ? WriteFolder : WriteLayers)(context, chosen, *model,
                                              flags.output);
}

MOE_REGISTER_COMMAND({
    .name = "quantize",
    .summary = "writes a model's MoE layers in another weight format",
    .details = "MODEL is a Hugging Face folder, or a file that moe wrote. The "
               "result opens with\n"
               "--model on any CPU, and a folder also with moekit.load_model. "
               "Routers and biases\n"
               "keep their values, and in a folder so do shared experts. The "
               "weight error is the\n"
               "root mean square of the change over that of the weights.",
    .operands = "MODEL",
    .most_operands = 1,
    .bind = Bind<QuantizeFlags, Quantize>,
});

}  // namespace
}  // namespace moe::cli

// moe inspect: a model's MoE layers, from the headers of its files alone.

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/str_format.h"
#include "moe/base/memory.h"
#include "moe/config/json.h"
#include "moe/pretrained/open_model.h"
#include "tools/cli/command.h"
#include "tools/cli/describe.h"
#include "tools/cli/layer_flags.h"
#include "tools/cli/text.h"

namespace moe::cli {
namespace {

struct InspectFlags {
  void AddTo(Parser& parser) {
    parser.AddSwitch(
        "--json", &json,
        "print the moekit config of the first MoE layer, or of --layer");
    parser.Add("--model", &layer.model, "PATH", "another way to give MODEL");
    parser.Add("--layer", &layer.layer, "N",
               "the index of the one layer to describe");
    layer.AddOverridesTo(parser);
  }

  bool json = false;
  LayerFlags layer;
};

// Layers that have the same config.
struct Kind {
  LayerConfig config;
  std::vector<int64_t> layers;
};

struct Survey {
  std::vector<Kind> kinds;
  // Those whose shards are not there, or not whole, and the first reason.
  std::vector<int64_t> unavailable;
  absl::Status reason;
};

absl::StatusOr<Survey> TakeSurvey(const StoredModel& model,
                                  const LayerFlags& flags) {
  Survey survey;
  for (const int64_t index : flags.Indices(model)) {
    const absl::StatusOr<StoredLayer> layer = model.Layer(index);
    if (absl::IsUnavailable(layer.status())) {
      survey.unavailable.push_back(index);
      survey.reason.Update(layer.status());
      continue;
    }
    MOE_RETURN_IF_ERROR(layer.status());
    MOE_ASSIGN_OR_RETURN(LayerConfig config, flags.Apply(layer->config));
    config.seed = 0;  // It has no bearing on stored weights.
    auto kind =
        std::ranges::find(survey.kinds, config.ToJson(),
                          [](const Kind& k) { return k.config.ToJson(); });
    if (kind == survey.kinds.end()) kind = survey.kinds.insert(kind, {config});
    kind->layers.push_back(index);
  }
  if (survey.kinds.empty()) return survey.reason;
  return survey;
}

// Of all the layers, in `format` or, if that is empty, as they are.
absl::StatusOr<LayerSummary> Total(const Survey& survey,
                                   const std::string& format) {
  LayerSummary total;
  for (Kind kind : survey.kinds) {
    if (!format.empty()) MOE_RETURN_IF_ERROR(kind.config.SetWeights(format));
    MOE_ASSIGN_OR_RETURN(const LayerSummary one,
                         MoELayer::Describe(kind.config));
    total.total_parameters += one.total_parameters * std::ssize(kind.layers);
    total.active_parameters += one.active_parameters * std::ssize(kind.layers);
    total.bytes += one.bytes * std::ssize(kind.layers);
  }
  return total;
}

absl::Status PrintSurvey(const Survey& survey) {
  for (const Kind& kind : survey.kinds) {
    MOE_ASSIGN_OR_RETURN(const LayerSummary summary,
                         MoELayer::Describe(kind.config));
    absl::PrintF("\n%s %s\n%s",
                 kind.layers.size() == 1 ? "Layer" : "Each of layers",
                 RangesText(kind.layers), DescribeLayer(kind.config, summary));
  }
  MOE_ASSIGN_OR_RETURN(const LayerSummary total, Total(survey, ""));
  absl::PrintF("\nThese layers together\n%s\nTheir memory in each format\n",
               Field("parameters", SizeText(total)));
  for (const std::string& format : Format::Names()) {
    const std::optional<Format> usable = Format::FromName(format);
    if (!usable || !usable->can_encode()) continue;
    MOE_ASSIGN_OR_RETURN(const LayerSummary converted, Total(survey, format));
    absl::PrintF("%s", Field(format, BytesText(converted.bytes)));
  }
  if (!survey.unavailable.empty()) {
    absl::PrintF("\nLeft out, for want of their shards: layers %s\n  %s\n",
                 RangesText(survey.unavailable),
                 Printable(survey.reason.message()));
  }
  return absl::OkStatus();
}

absl::Status Inspect(const InspectFlags& flags, Operands operands) {
  MOE_ASSIGN_OR_RETURN(const LayerFlags layer, flags.layer.WithModel(operands));
  if (flags.json) {
    MOE_ASSIGN_OR_RETURN(const ChosenLayer chosen, layer.Choose());
    absl::PrintF("%s\n", ToJsonText(chosen.config.ToJson(), /*indented=*/true));
    return absl::OkStatus();
  }
  MOE_ASSIGN_OR_RETURN(const std::unique_ptr<StoredModel> model,
                       OpenModel(layer.model));
  MOE_ASSIGN_OR_RETURN(const Survey survey, TakeSurvey(*model, layer));
  absl::PrintF("Model: %s (%s)\nMoE layers: %s\n", Printable(layer.model),
               model->Description(), RangesText(model->Layers()));
  return PrintSurvey(survey);
}

MOE_REGISTER_COMMAND({
    .name = "inspect",
    .summary = "describes the MoE layers of a model",
    .details =
        "MODEL is a Hugging Face folder, a GGUF file, or a file that moe "
        "wrote.\nNo weights are read.",
    .operands = "MODEL",
    .most_operands = 1,
    .bind = Bind<InspectFlags, Inspect>,
});

}  // namespace
}  // namespace moe::cli

#include "tools/cli/common_flags.h"

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/flags/flag.h"
#include "moe/base/status.h"
#include "moe/pretrained/open_model.h"
#include "tools/cli/job.h"
#include "tools/cli/text.h"

ABSL_FLAG(std::string, config, "", "the layer's config, a JSON file");
ABSL_FLAG(std::string, model, "",
          "a Hugging Face folder, or a file that moe wrote");
ABSL_FLAG(std::optional<int64_t>, layer, std::nullopt,
          "the index of the model's layer (default: its first MoE layer)");
ABSL_FLAG(std::string, router, "", "the router; `moe list` shows them");
ABSL_FLAG(std::string, backend, "", "the backend: highway, eigen or cuda");
ABSL_FLAG(
    std::string, weights, "",
    "the format of the experts' weights, such as f32, bf16, int8 or int4");
ABSL_FLAG(std::optional<int>, threads, std::nullopt,
          "the number of threads; 0 for all the CPUs that may be used");
ABSL_FLAG(std::string, output, "", "the file to write");
ABSL_FLAG(bool, json, false, "print JSON");

namespace moe::cli {
namespace {

absl::Status AsUsageError(std::string_view flag, const absl::Status& status) {
  return status.ok() ? status : UsageError(Within(flag, status).message());
}

// Of a valid config, keeps the options that the new router accepts too.
absl::Status SetRouter(LayerConfig& config, const std::string& name) {
  MOE_RETURN_IF_ERROR(Registry<Router>::Global().Find(name).status());
  const auto valid = [&] { return MoELayer::Describe(config).ok(); };
  const bool was_valid = valid();
  config.router.type = name;
  if (!was_valid || valid()) return absl::OkStatus();
  Json::Value& kept = config.router.options;
  const Json::Value options = std::exchange(kept, Json::objectValue);
  for (const std::string& key : options.getMemberNames()) {
    kept[key] = options[key];
    if (!valid()) kept.removeMember(key);
  }
  return absl::OkStatus();
}

absl::Status SetBackend(LayerConfig& config, const std::string& name) {
  if (name != config.backend.type) config.backend.options = {};
  config.backend.type = name;
  return Registry<Backend>::Global().Find(name).status();
}

absl::Status ChooseStored(const std::string& path, ChosenLayer& chosen) {
  MOE_ASSIGN_OR_RETURN(const std::unique_ptr<StoredModel> model,
                       OpenModel(path));
  const int64_t index = ChosenIndices(*model).front();
  MOE_ASSIGN_OR_RETURN(chosen.stored, model->Layer(index));
  chosen.config = chosen.stored->config;
  chosen.origin =
      absl::StrCat(path, ", layer ", index, " (", model->Description(), ")");
  return absl::OkStatus();
}

}  // namespace

std::vector<Flag> OverrideFlags(std::vector<Flag> own) {
  own.insert(own.end(), {{FLAGS_router, "NAME"},
                         {FLAGS_backend, "NAME"},
                         {FLAGS_weights, "FORMAT"},
                         {FLAGS_threads, "N"}});
  return own;
}

std::vector<Flag> ConfigFlags(std::vector<Flag> own) {
  own.emplace_back(FLAGS_config, "FILE");
  return OverrideFlags(std::move(own));
}

std::vector<Flag> LayerFlags(std::vector<Flag> own) {
  own.insert(own.end(), {{FLAGS_model, "PATH"}, {FLAGS_layer, "N"}});
  return ConfigFlags(std::move(own));
}

absl::StatusOr<LayerConfig> WithFlags(LayerConfig config) {
  if (const std::string name = absl::GetFlag(FLAGS_backend); !name.empty()) {
    MOE_RETURN_IF_ERROR(AsUsageError("--backend", SetBackend(config, name)));
  }
  if (const std::string name = absl::GetFlag(FLAGS_router); !name.empty()) {
    MOE_RETURN_IF_ERROR(AsUsageError("--router", SetRouter(config, name)));
  }
  if (const std::string name = absl::GetFlag(FLAGS_weights); !name.empty()) {
    MOE_RETURN_IF_ERROR(AsUsageError("--weights", config.SetWeights(name)));
  }
  if (const std::optional<int> threads = absl::GetFlag(FLAGS_threads)) {
    MOE_RETURN_IF_ERROR(CheckRange("--threads", *threads, 0, kMostThreads));
    config.backend.threads = *threads;
  }
  if (config.backend.threads == 0)
    config.backend.threads = Job::Current().threads;
  MOE_RETURN_IF_ERROR(MoELayer::Describe(config).status());
  return config;
}

absl::StatusOr<MoELayer> ChosenLayer::Create(Combine combine) const {
  MOE_ASSIGN_OR_RETURN(
      const Parallelism parallelism,
      Job::Current().Divide(absl::GetFlag(FLAGS_layer).value_or(0),
                            config.routing_choices(), combine));
  absl::StatusOr<MoELayer> layer = stored
                                       ? stored->Load(config, parallelism)
                                       : MoELayer::Create(config, parallelism);
  if (!absl::IsResourceExhausted(layer.status())) return layer;
  return absl::ResourceExhaustedError(absl::StrCat(
      origin, ": ", layer.status().message(), "; try a smaller --weights"));
}

absl::StatusOr<ChosenLayer> ChooseLayer(std::string_view fallback) {
  const std::string model = absl::GetFlag(FLAGS_model);
  const std::string file = absl::GetFlag(FLAGS_config);
  ChosenLayer chosen{.origin = "the built-in config"};
  if (!model.empty()) {
    MOE_RETURN_IF_ERROR(ChooseStored(model, chosen));
  } else if (absl::GetFlag(FLAGS_layer)) {
    return UsageError("--layer needs --model");
  } else {
    MOE_ASSIGN_OR_RETURN(chosen.config, LayerConfig::FromText(fallback));
  }
  if (!file.empty()) {
    MOE_ASSIGN_OR_RETURN(chosen.config, LayerConfig::FromFile(file));
    chosen.origin =
        chosen.stored ? absl::StrCat(chosen.origin, " with ", file) : file;
  }
  absl::StatusOr<LayerConfig> config = WithFlags(chosen.config);
  if (IsUsageError(config.status())) return config.status();
  MOE_RETURN_IF_ERROR(Within(chosen.origin, config.status()));
  chosen.config = *std::move(config);
  if (chosen.stored) {
    MOE_RETURN_IF_ERROR(
        Within(chosen.origin, chosen.stored->CheckFits(chosen.config)));
  }
  return chosen;
}

absl::StatusOr<std::string> ModelPath(const std::string& operand) {
  const std::string flag = absl::GetFlag(FLAGS_model);
  if (flag.empty() == operand.empty()) {
    return UsageError(
        "name one model: a Hugging Face folder, or a file that moe wrote");
  }
  absl::SetFlag(&FLAGS_model, flag + operand);
  return flag + operand;
}

std::vector<int64_t> ChosenIndices(const StoredModel& model) {
  const std::optional<int64_t> index = absl::GetFlag(FLAGS_layer);
  return index ? std::vector{*index} : model.Layers();
}

}  // namespace moe::cli

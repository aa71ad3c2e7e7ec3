#include "tools/cli/layer_flags.h"

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "moe/base/memory.h"
#include "moe/base/status.h"
#include "moe/pretrained/open_model.h"
#include "tools/cli/job.h"
#include "tools/cli/text.h"

namespace moe::cli {
namespace {

// Small, fine-grained, with a shared expert.
constexpr std::string_view kBuiltInConfig = R"({
  "d_model": 512,
  "router": {"top_k": 4},
  "experts": {"count": 16, "hidden": 256},
  "shared_experts": {"count": 1}
})";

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

absl::Status ChooseStored(const LayerFlags& flags, ChosenLayer& chosen) {
  MOE_ASSIGN_OR_RETURN(const std::unique_ptr<StoredModel> model,
                       OpenModel(flags.model));
  const int64_t index = flags.Indices(*model).front();
  MOE_ASSIGN_OR_RETURN(chosen.stored, model->Layer(index));
  chosen.config = chosen.stored->config;
  chosen.origin = absl::StrCat(flags.model, ", layer ", index, " (",
                               model->Description(), ")");
  chosen.index = flags.layer.value_or(0);
  return absl::OkStatus();
}

absl::Status ChooseCache(const LayerFlags& flags, ChosenLayer& chosen) {
  const bool can_page = chosen.stored && Job::Current().ranks == nullptr;
  if (!flags.memory.empty()) {
    if (!can_page) return UsageError("--memory needs --model, and one process");
    const absl::StatusOr<int64_t> bytes = ParseBytes(flags.memory);
    MOE_RETURN_IF_ERROR(AsUsageError("--memory", bytes.status()));
    chosen.cache = std::make_shared<ExpertCache>(*bytes);
  } else if (can_page && chosen.config.backend.type == "highway") {
    MOE_ASSIGN_OR_RETURN(const LayerSummary summary,
                         MoELayer::Describe(chosen.config));
    if (const int64_t free = FreeMemory::Now().bytes; summary.bytes > free)
      chosen.cache = std::make_shared<ExpertCache>(free / 2);
  }
  return absl::OkStatus();
}

}  // namespace

void LayerFlags::AddMachineTo(Parser& parser) {
  parser.Add("--backend", &backend, "NAME",
             "the backend: highway, eigen or cuda");
  parser.Add(
      "--weights", &weights, "FORMAT",
      "the format of the experts' weights, such as f32, bf16, int8 or int4");
  parser.Add("--threads", &threads, "N",
             "the number of threads; 0 for all the CPUs that may be used");
}

void LayerFlags::AddOverridesTo(Parser& parser) {
  parser.Add("--router", &router, "NAME", "the router; `moe list` shows them");
  AddMachineTo(parser);
}

void LayerFlags::AddConfigTo(Parser& parser) {
  parser.Add("--config", &config, "FILE", "the layer's config, a JSON file");
  AddOverridesTo(parser);
}

void LayerFlags::AddTo(Parser& parser) {
  parser.Add("--model", &model, "PATH",
             "a Hugging Face folder, a GGUF file, or a file that moe wrote");
  parser.Add("--layer", &layer, "N",
             "the index of the model's layer (default: its first MoE layer)");
  AddConfigTo(parser);
}

void LayerFlags::AddMemoryTo(Parser& parser) {
  parser.Add(
      "--memory", &memory, "SIZE",
      "the most memory for the model's routed experts, such as 2GiB; the "
      "others are read when they are needed");
}

absl::StatusOr<LayerConfig> LayerFlags::Apply(LayerConfig base) const {
  if (!backend.empty())
    MOE_RETURN_IF_ERROR(AsUsageError("--backend", SetBackend(base, backend)));
  if (!router.empty())
    MOE_RETURN_IF_ERROR(AsUsageError("--router", SetRouter(base, router)));
  if (!weights.empty())
    MOE_RETURN_IF_ERROR(AsUsageError("--weights", base.SetWeights(weights)));
  if (threads) {
    MOE_RETURN_IF_ERROR(CheckRange("--threads", *threads, 0, kMostThreads));
    base.backend.threads = static_cast<int>(*threads);
  }
  if (base.backend.threads == 0) base.backend.threads = Job::Current().threads;
  MOE_RETURN_IF_ERROR(MoELayer::Describe(base).status());
  return base;
}

absl::StatusOr<MoELayer> ChosenLayer::Create(Combine combine) const {
  if (cache != nullptr) return stored.value().Page(config, cache);
  MOE_ASSIGN_OR_RETURN(
      const Parallelism parallelism,
      Job::Current().Divide(index, config.routing_choices(), combine));
  absl::StatusOr<MoELayer> layer = stored
                                       ? stored->Load(config, parallelism)
                                       : MoELayer::Create(config, parallelism);
  if (!absl::IsResourceExhausted(layer.status())) return layer;
  return absl::ResourceExhaustedError(absl::StrCat(
      origin, ": ", layer.status().message(), "; try a smaller --weights"));
}

std::string ChosenLayer::PagingText() const {
  if (cache == nullptr) return "";
  const PagingCounts counts = cache->counts();
  return absl::StrCat("Paging: ", BytesText(counts.bytes_resident), " of ",
                      BytesText(cache->limit()), " in use; ", counts.hits,
                      " hits, ", counts.misses, " misses, ",
                      BytesText(counts.bytes_read), " read\n");
}

absl::StatusOr<ChosenLayer> LayerFlags::Choose() const {
  return Choose({.config = LayerConfig::FromText(kBuiltInConfig).value(),
                 .origin = "the built-in config"});
}

absl::StatusOr<ChosenLayer> LayerFlags::Choose(ChosenLayer fallback) const {
  ChosenLayer chosen = std::move(fallback);
  if (!model.empty()) {
    MOE_RETURN_IF_ERROR(ChooseStored(*this, chosen));
  } else if (layer) {
    return UsageError("--layer needs --model");
  }
  if (!config.empty()) {
    MOE_ASSIGN_OR_RETURN(chosen.config, LayerConfig::FromFile(config));
    chosen.origin =
        chosen.stored ? absl::StrCat(chosen.origin, " with ", config) : config;
  }
  absl::StatusOr<LayerConfig> changed = Apply(chosen.config);
  if (IsUsageError(changed.status())) return changed.status();
  MOE_RETURN_IF_ERROR(Within(chosen.origin, changed.status()));
  chosen.config = *std::move(changed);
  if (chosen.stored) {
    MOE_RETURN_IF_ERROR(
        Within(chosen.origin, chosen.stored->CheckFits(chosen.config)));
  }
  MOE_RETURN_IF_ERROR(ChooseCache(*this, chosen));
  return chosen;
}

absl::StatusOr<LayerFlags> LayerFlags::WithModel(Operands operands) const {
  LayerFlags flags = *this;
  if (model.empty() && !operands.empty()) flags.model = operands.front();
  if (flags.model.empty() || (!model.empty() && !operands.empty())) {
    return UsageError(
        "name one model: a Hugging Face folder, a GGUF file, or a file that "
        "moe wrote");
  }
  return flags;
}

std::vector<int64_t> LayerFlags::Indices(const StoredModel& stored) const {
  return layer ? std::vector{*layer} : stored.Layers();
}

}  // namespace moe::cli

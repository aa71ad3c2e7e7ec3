#include "moe/config/config.h"

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/str_cat.h"
#include "moe/base/names.h"
#include "moe/base/status.h"
#include "moe/config/json.h"

namespace moe {
namespace {

constexpr Bounds<int64_t> kWidths{1, kLargestWidth};
constexpr int64_t kLargestConfig = 1 << 20;

void ReadExperts(Options& options, LayerConfig& config) {
  ExpertsConfig& experts = config.experts;
  experts.type = options.String("type", experts.type, "kind of expert");
  experts.count =
      options.Int("count", std::nullopt, "routed experts", {1, kMostExperts});
  experts.hidden =
      options.Int("hidden", std::nullopt, "width of one expert", kWidths);
  experts.weights = ReadFormat(options, experts.weights);
  experts.identity_count =
      options.Int("identity_count", 0, "experts that return their input",
                  {0, kMostExperts});
  experts.weigh_input =
      options.Bool("weigh_input", false, "apply gate weights to the input");
  experts.latent = options.Int("latent", 0, "width that the experts work at",
                               {0, kLargestWidth});
  experts.output_bias =
      options.Bool("output_bias", false, "add a bias to the sum");
  experts.options = options.Unread();
}

void ReadRouter(Options& options, LayerConfig& config) {
  RouterConfig& router = config.router;
  router.type = options.String("type", router.type, "routing strategy");
  router.top_k =
      options.Int("top_k", std::nullopt, "experts a token",
                  {1, std::max<int64_t>(1, config.routing_choices())});
  router.options = options.Unread();
}

void ReadSharedExperts(Options& options, LayerConfig& config) {
  SharedExpertsConfig& shared = config.shared_experts;
  const Json::Value given = options.Unread();
  const std::string type =
      options.String("type", config.experts.type, "kind of expert");
  // A section that describes shared experts without counting them means one.
  shared.count = options.Int("count", given.empty() ? 0 : 1, "shared experts",
                             {0, kLargestWidth});
  const int64_t hidden =
      options.Int("hidden", config.experts.hidden, "width of one", kWidths);
  if (shared.count * hidden > kLargestWidth) {
    options.Refuse("count", absl::StrCat("count * hidden must be at most ",
                                         kLargestWidth));
  }
  const Format weights = ReadFormat(options, config.experts.weights);
  shared.gated = options.Bool("gated", false, "multiply by a learned sigmoid");
  if (!given["type"].isNull()) shared.type = type;
  if (!given["hidden"].isNull()) shared.hidden = hidden;
  if (!given["weights"].isNull() || !given["scale_group"].isNull())
    shared.weights = weights;
  shared.options = options.Unread();
}

void ReadBackend(Options& options, LayerConfig& config) {
  BackendConfig& backend = config.backend;
  backend.type = options.String("type", backend.type, "where the layer runs");
  backend.threads = static_cast<int>(
      options.Int("threads", 0, "0 for all", {0, kMostThreads}));
  backend.options = options.Unread();
}

struct Section {
  const char* name;
  void (*read)(Options&, LayerConfig&);
};

// In the order in which they depend on each other.
constexpr Section kSections[] = {{"experts", ReadExperts},
                                 {"router", ReadRouter},
                                 {"shared_experts", ReadSharedExperts},
                                 {"backend", ReadBackend}};

// A missing key is usually a mistyped one, so the keys beside it are named.
absl::Status ExplainFailure(const Options& options, const Json::Value& given) {
  const std::vector<std::string> others = options.Unread().getMemberNames();
  if (others.empty()) return options.status();
  for (const OptionInfo& option : options.declared()) {
    if (!option.fallback.isNull() || !given[option.key].isNull()) continue;
    Json::Value keys;
    for (const std::string& key : others) keys.append(key);
    return Invalid(options.status().message(), " (is ", option.key,
                   " mistyped? The section also has ", Excerpt(keys), ")");
  }
  return options.status();
}

void WriteFormat(const Format& format, const Format& fallback,
                 Json::Value& section) {
  section["weights"] = std::string(format.name());
  if (format.scale_group != fallback.scale_group)
    section["scale_group"] = format.scale_group;
}

void SetFormat(Format named, Format& format) {
  named.scale_group = format.scale_group;
  format = named;
}

}  // namespace

Format ReadFormatName(Options& options, std::string_view key,
                      const Format& fallback, std::string_view help) {
  const std::vector<std::string> names = Format::Names();
  const size_t index = options.Index(
      key, names, std::ranges::find(names, fallback.name()) - names.begin(),
      help);
  const std::optional<Format> named = Format::FromName(names[index]);
  if (!named)
    options.Refuse(key, "cannot be used: " + Format::Problem(names[index]));
  Format format = fallback;
  SetFormat(named.value_or(fallback), format);
  return format;
}

Format ReadFormat(Options& options, const Format& fallback) {
  Format format = ReadFormatName(options, "weights", fallback, "weight format");
  format.scale_group = static_cast<int>(
      options.Int("scale_group", fallback.scale_group,
                  "weights that share a scale, if the format lets you choose",
                  {Format::kScaleGroupMultiple, Format::kLargestScaleGroup}));
  if (format.scale_group % Format::kScaleGroupMultiple != 0) {
    options.Refuse("scale_group", absl::StrCat("must be a multiple of ",
                                               Format::kScaleGroupMultiple));
  }
  return format;
}

absl::StatusOr<LayerConfig> LayerConfig::FromJson(const Json::Value& json) {
  LayerConfig config;
  Options top("", json);
  config.d_model = top.Int("d_model", std::nullopt, "model width", kWidths);
  config.seed =
      top.Int("seed", config.seed, "of the initial weights", {.min = 0});
  absl::Status sections;
  for (const Section& section : kSections) {
    const Json::Value given = top.Any(section.name, "");
    Options options(section.name, given);
    section.read(options, config);
    sections.Update(ExplainFailure(options, given));
  }
  MOE_RETURN_IF_ERROR(top.Finish());
  MOE_RETURN_IF_ERROR(sections);
  return config;
}

absl::StatusOr<LayerConfig> LayerConfig::FromText(std::string_view text) {
  MOE_ASSIGN_OR_RETURN(const Json::Value json, ParseJson(text, kLargestConfig));
  return FromJson(json);
}

absl::StatusOr<LayerConfig> LayerConfig::FromFile(
    const std::filesystem::path& path) {
  MOE_ASSIGN_OR_RETURN(const Json::Value json,
                       ReadJsonFile(path, kLargestConfig));
  absl::StatusOr<LayerConfig> config = FromJson(json);
  MOE_RETURN_IF_ERROR(Within(path.string(), config.status()));
  return config;
}

Json::Value LayerConfig::ToJson() const {
  Json::Value json;
  json["d_model"] = d_model;
  json["seed"] = seed;

  Json::Value& routing = json["router"] = router.options;
  routing["type"] = router.type;
  routing["top_k"] = router.top_k;

  Json::Value& routed = json["experts"] = experts.options;
  routed["type"] = experts.type;
  routed["count"] = experts.count;
  routed["hidden"] = experts.hidden;
  WriteFormat(experts.weights, Format(), routed);
  if (experts.identity_count != 0)
    routed["identity_count"] = experts.identity_count;
  if (experts.weigh_input) routed["weigh_input"] = true;
  if (experts.latent != 0) routed["latent"] = experts.latent;
  if (experts.output_bias) routed["output_bias"] = true;

  if (shared_experts.count != 0 || !shared_experts.options.empty()) {
    Json::Value& shared = json["shared_experts"] = shared_experts.options;
    shared["count"] = shared_experts.count;
    if (shared_experts.type) shared["type"] = *shared_experts.type;
    if (shared_experts.hidden) shared["hidden"] = *shared_experts.hidden;
    if (shared_experts.weights)
      WriteFormat(*shared_experts.weights, experts.weights, shared);
    if (shared_experts.gated) shared["gated"] = true;
  }

  Json::Value& running = json["backend"] = backend.options;
  running["type"] = backend.type;
  running["threads"] = backend.threads;
  return json;
}

absl::Status LayerConfig::SetWeights(std::string_view name) {
  const std::optional<Format> format = Format::FromName(name);
  if (const std::string problem = Format::Problem(name); !problem.empty())
    return Invalid("the format \"", name, "\" cannot be used: ", problem);
  if (!format) return Invalid(UnknownName("format", name, Format::Names()));
  // A checkpoint's format is that of its routed experts, and asking for it must
  // not round the rest. f32 rounds nothing.
  if (name == experts.weights.name() && format->scalar() != Scalar::kF32)
    return absl::OkStatus();
  SetFormat(*format, experts.weights);
  if (shared_experts.weights) SetFormat(*format, *shared_experts.weights);
  for (Json::Value* options : {&experts.options, &shared_experts.options}) {
    if (!options->isObject()) continue;
    for (const std::string& key : options->getMemberNames()) {
      if (key.ends_with(kOwnFormatSuffix) && (*options)[key].isString())
        options->removeMember(key);
    }
  }
  return absl::OkStatus();
}

Options PluginOptions(const std::string& section, const Json::Value& options) {
  Options own(section, Json::Value());
  LayerConfig unused;
  for (const Section& candidate : kSections) {
    if (section == candidate.name) candidate.read(own, unused);
  }
  Options reader(section, options);
  for (const OptionInfo& option : own.declared()) reader.Mention(option.key);
  return reader;
}

}  // namespace moe

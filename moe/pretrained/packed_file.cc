#include "moe/pretrained/packed_file.h"

#include <algorithm>
#include <cstddef>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "moe/base/status.h"
#include "moe/config/json.h"
#include "moe/io/layer_file.h"

namespace moe {
namespace {

constexpr std::string_view kDenseSuffix = ".weight";

class PackedFile final : public ModelWeights {
 public:
  explicit PackedFile(SafetensorsReader file) : file_(std::move(file)) {}

  absl::StatusOr<std::vector<RoutedExperts>> Experts() const override {
    std::vector<RoutedExperts> layers;
    std::string last;
    for (const auto& [name, tensor] : file_.tensors()) {
      if (name.ends_with(kDenseSuffix)) continue;
      const size_t leaf = name.rfind('.') + 1;
      const std::string module = name.substr(0, leaf);
      if (std::exchange(last, module) != module || layers.empty())
        layers.push_back(
            {.block = std::string(absl::StripSuffix(module, "experts."))});
      MOE_ASSIGN_OR_RETURN(StoredParameter parameter, Get(name));
      parameter.spec.name = "experts." + name.substr(leaf);
      parameter.spec.per_expert = true;
      parameter.spec.gated = name.ends_with("gate_up");
      layers.back().parameters.push_back(std::move(parameter));
      layers.back().tensors.push_back(name);
    }
    for (RoutedExperts& layer : layers) {  // In the order of their use.
      std::ranges::sort(
          layer.parameters, std::greater(),
          [](const StoredParameter& parameter) { return parameter.spec.name; });
    }
    return layers;
  }

  std::vector<std::string> DenseNames() const override {
    std::vector<std::string> names;
    for (const auto& [name, tensor] : file_.tensors()) {
      if (name.ends_with(kDenseSuffix))
        names.emplace_back(absl::StripSuffix(name, kDenseSuffix));
    }
    return names;
  }

  absl::StatusOr<StoredDense> Dense(std::string_view module) const override {
    const std::string name = absl::StrCat(module, kDenseSuffix);
    MOE_ASSIGN_OR_RETURN(StoredParameter weight, Get(name));
    if (weight.spec.shape.size() != 2)
      return file_.Find(name)->Error("must be a matrix");
    return StoredDense{std::move(weight), /*quantized=*/true, {name}};
  }

 private:
  absl::StatusOr<StoredParameter> Get(const std::string& name) const {
    MOE_ASSIGN_OR_RETURN(const ParameterSpec spec, PackedSpec(file_, name));
    return LocateParameter(file_, name, spec);
  }

  SafetensorsReader file_;
};

}  // namespace

absl::StatusOr<std::optional<std::string>> PackedFileOf(
    const SafetensorsReader& model) {
  const auto found = model.metadata().find(kPackedFileKey);
  if (found == model.metadata().end()) return std::nullopt;
  const std::string& name = found->second;
  if (!name.starts_with("packed") || !name.ends_with(".safetensors") ||
      absl::StrContains(name, '/') || absl::StrContains(name, '\0')) {
    return Invalid(model.path(), ": ", kPackedFileKey, " is ", Excerpt(name),
                   ", but must be like \"packed.safetensors\"");
  }
  return name;
}

absl::StatusOr<std::optional<std::string>> PackedFileOf(
    const std::filesystem::path& model) {
  if (model.filename() != "model.safetensors") return std::nullopt;
  MOE_ASSIGN_OR_RETURN(const auto file, SafetensorsReader::Open(model));
  return PackedFileOf(file);
}

absl::StatusOr<ParameterSpec> PackedSpec(const SafetensorsReader& file,
                                         const std::string& name) {
  MOE_RETURN_IF_ERROR(FormatVersionOf(file).status());
  MOE_ASSIGN_OR_RETURN(const StoredTensor tensor, file.Get(name));
  if (tensor.shape.size() < 2 || tensor.shape.size() > 3 || tensor.bytes == 0)
    return tensor.Error("must be a matrix, or one for each expert");
  MOE_ASSIGN_OR_RETURN(const std::string text, file.Metadata(name));
  const absl::StatusOr<Json::Value> json = ParseJson(text);
  MOE_RETURN_IF_ERROR(Within(file.path() + ": " + name, json.status()));
  Options options(name, *json);
  ParameterSpec spec{name, tensor.shape, ReadFormat(options, Format())};
  spec.shape.back() =
      options.Int("inputs", std::nullopt, "", {1, kMostExperts});
  MOE_RETURN_IF_ERROR(Within(file.path(), options.Finish()));
  return spec;
}

absl::StatusOr<std::unique_ptr<ModelWeights>> OpenPackedFile(
    const std::filesystem::path& path) {
  MOE_ASSIGN_OR_RETURN(SafetensorsReader file, SafetensorsReader::Open(path));
  MOE_RETURN_IF_ERROR(FormatVersionOf(file).status());
  return std::make_unique<PackedFile>(std::move(file));
}

void AddPacked(SafetensorsWriter& writer, Context& context,
               const std::string& name, const StoredParameter& parameter) {
  Json::Value json;
  json["weights"] = std::string(parameter.spec.format.name());
  json["scale_group"] = parameter.spec.format.scale_group;
  json["inputs"] = parameter.spec.cols();
  writer.SetMetadata(kFormatVersionKey, absl::StrCat(kLayerFileVersion));
  writer.SetMetadata(name, ToJsonText(json));
  AddParameter(writer, context, name, parameter);
}

}  // namespace moe

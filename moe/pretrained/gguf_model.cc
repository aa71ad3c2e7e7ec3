#include "moe/pretrained/gguf_model.h"

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_join.h"
#include "moe/base/status.h"
#include "moe/io/gguf_reader.h"
#include "moe/pretrained/published_model.h"
#include "moe/pretrained/read_block.h"

namespace moe::pretrained {
namespace {

// The values of the key "expert_gating_func".
constexpr int64_t kSoftmax = 1;
constexpr int64_t kSigmoid = 2;

// What llama.cpp knows of an architecture without its keys.
struct Architecture {
  std::string_view name;
  bool normalizes = true;
  // If it has keys for its score and for normalising, the score by default.
  int64_t keyed_score = 0;
};

constexpr Architecture kArchitectures[] = {{"deepseek", false},
                                           {"deepseek2", false, kSoftmax},
                                           {"deepseek32", false, kSigmoid},
                                           {"glm-dsa", false, kSigmoid},
                                           {"glm4moe", false, kSigmoid},
                                           {"gpt-oss"},
                                           {"granitehybrid"},
                                           {"granitemoe"},
                                           {"llama"},
                                           {"olmoe", false},
                                           {"qwen2moe", false},
                                           {"qwen35moe"},
                                           {"qwen3moe"},
                                           {"qwen3next"},
                                           {"qwen3vlmoe"}};

// Tensors whose rows, in each group, make up a parameter one after the other.
using Source = std::vector<GgufTensor>;

StoredParameter Bind(const ParameterSpec& spec, const Source& source) {
  // A bias has its tensors side by side, and is f32, with a word for a value.
  const bool side_by_side = source.front().shape.back() != spec.cols();
  const int64_t parts = std::ssize(source);
  const int64_t rows_each = spec.rows() / parts;
  const auto read = [=](RowRange range, uint32_t* words, Arena& scratch) {
    for (int64_t row = range.first, end = row + range.count; row < end;) {
      int64_t count = 1;
      for (int64_t i = 0; side_by_side && i < parts; ++i) {
        MOE_RETURN_IF_ERROR(source[i].ReadRows(
            row, 1, spec.format, words + i * spec.cols() / parts, scratch));
      }
      if (!side_by_side) {
        count = std::min(end - row, rows_each - row % rows_each);
        MOE_RETURN_IF_ERROR(source[row / rows_each].ReadRows(
            range.group * rows_each + row % rows_each, count, spec.format,
            words, scratch));
      }
      row += count;
      words += count * spec.row_words();
    }
    return absl::OkStatus();
  };
  const auto read_ahead = [=](int64_t group) {
    for (const GgufTensor& part : source)
      part.ReadAhead(group * rows_each, rows_each);
  };
  return {spec, [read] { return read; }, read_ahead};
}

class LayerReader {
 public:
  LayerReader(const GgufReader& file, const Architecture& architecture,
              int64_t index)
      : file_(file),
        architecture_(architecture),
        index_(index),
        prefix_(absl::StrCat("blk.", index, ".")) {}

  absl::StatusOr<StoredLayer> Read() {
    MOE_ASSIGN_OR_RETURN(d_model_, file_.Count(Key("embedding_length")));
    MOE_ASSIGN_OR_RETURN(count_, file_.Count(Key("expert_count")));
    config_["d_model"] = d_model_;
    MOE_RETURN_IF_ERROR(ReadRouter());
    MOE_RETURN_IF_ERROR(ReadRouted());
    MOE_RETURN_IF_ERROR(ReadShared());
    MOE_RETURN_IF_ERROR(CheckAllTaken());
    absl::StatusOr<StoredLayer> layer = Assemble();
    MOE_RETURN_IF_ERROR(
        Within(absl::StrCat(file_.path(), ", layer ", index_), layer.status()));
    return layer;
  }

 private:
  std::string Key(std::string_view name) const {
    return absl::StrCat(architecture_.name, ".", name);
  }

  bool Has(std::string_view name) const {
    return file_.tensors().contains(absl::StrCat(prefix_, name));
  }

  absl::StatusOr<GgufTensor> Find(std::string_view name) const {
    const auto found = file_.tensors().find(absl::StrCat(prefix_, name));
    if (found != file_.tensors().end()) return found->second;
    return Invalid(file_.path(), ": tensor \"", prefix_, name, "\" is missing");
  }

  // Adds a tensor to a parameter, and returns its format.
  absl::StatusOr<Format> Take(const std::string& parameter,
                              std::string_view name, const Shape& shape) {
    MOE_ASSIGN_OR_RETURN(const GgufTensor tensor, Find(name));
    // A file may leave out dimensions of 1, or add them.
    const auto trimmed = [](Shape lengths) {
      while (lengths.size() > 1 && lengths.front() == 1)
        lengths.erase(lengths.begin());
      return lengths;
    };
    if (trimmed(tensor.shape) != trimmed(shape)) {
      return tensor.Error(absl::StrCat("has shape ", ShapeText(tensor.shape),
                                       ", but must be ", ShapeText(shape)));
    }
    taken_.insert(tensor.name);
    sources_[parameter].push_back(tensor);
    return tensor.CheckedFormat();
  }

  absl::Status ReadScore(Json::Value& router) const {
    router["score"] = "softmax";
    router["normalize"] = architecture_.normalizes;
    if (architecture_.keyed_score == 0) return absl::OkStatus();
    const std::string key = Key("expert_gating_func");
    MOE_ASSIGN_OR_RETURN(int64_t score, file_.Count(key, 0));
    // Early files of GLM-4.7-Flash have DeepSeek's architecture and no key.
    // Only models that score by sigmoid have this bias.
    if (score == 0)
      score = Has("exp_probs_b.bias") ? kSigmoid : architecture_.keyed_score;
    if (score != kSoftmax && score != kSigmoid) {
      return Invalid(file_.path(), ": key \"", key, "\" is ", score,
                     ", but must be 1 (softmax) or 2 (sigmoid)");
    }
    if (score == kSigmoid) router["score"] = "sigmoid";
    MOE_ASSIGN_OR_RETURN(const int64_t normalize,
                         file_.Count(Key("expert_weights_norm"), 0));
    router["normalize"] = normalize != 0;
    return absl::OkStatus();
  }

  absl::Status ReadRouter() {
    Json::Value& router = config_["router"];
    MOE_ASSIGN_OR_RETURN(router["top_k"],
                         file_.Count(Key("expert_used_count")));
    MOE_RETURN_IF_ERROR(ReadScore(router));
    MOE_ASSIGN_OR_RETURN(const double scale,
                         file_.Number(Key("expert_weights_scale"), 1));
    if (scale != 0 && scale != 1) router["scale"] = scale;
    MOE_ASSIGN_OR_RETURN(router["node_groups"],
                         file_.Count(Key("expert_group_count"), 1));
    MOE_ASSIGN_OR_RETURN(router["max_nodes_per_token"],
                         file_.Count(Key("expert_group_used_count"), 0));
    // As DeepSeek-V2 was trained.
    if (router["score"] == "softmax") router["group_score"] = "max";
    MOE_RETURN_IF_ERROR(
        Take("router.weight", "ffn_gate_inp.weight", {count_, d_model_})
            .status());
    for (const auto& [option, name] :
         {std::pair("linear_bias", "ffn_gate_inp.bias"),
          {"selection_bias", "exp_probs_b.bias"}}) {
      if (!Has(name)) continue;
      router[option] = true;
      MOE_RETURN_IF_ERROR(
          Take(absl::StrCat("router.", option), name, {count_}).status());
    }
    ChooseRouterType(router);
    return absl::OkStatus();
  }

  // The matrices "ffn_gate_" + `kind` and so on, with any biases.
  absl::Status ReadNetwork(const std::string& branch, std::string_view kind,
                           int64_t count) {
    const auto name = [&](std::string_view matrix, std::string_view part) {
      return absl::StrCat("ffn_", matrix, "_", kind, ".", part);
    };
    Json::Value& section = config_[branch];
    MOE_ASSIGN_OR_RETURN(const GgufTensor down, Find(name("down", "weight")));
    const int64_t width = down.shape.back();
    const bool biased = Has(name("down", "bias"));
    section["type"] = "swiglu";
    section["count"] = count;
    section["hidden"] = width;
    if (biased) section["bias"] = true;
    const auto take = [&](const char* parameter, std::string_view matrix,
                          int64_t rows,
                          int64_t cols) -> absl::StatusOr<Format> {
      const std::string full = absl::StrCat(branch, ".", parameter);
      if (biased) {
        MOE_RETURN_IF_ERROR(
            Take(full + "_bias", name(matrix, "bias"), {count, rows}).status());
      }
      return Take(full, name(matrix, "weight"), {count, rows, cols});
    };
    Format first;
    if (Has(name("gate_up", "weight"))) {
      MOE_ASSIGN_OR_RETURN(first,
                           take("gate_up", "gate_up", 2 * width, d_model_));
    } else {
      MOE_ASSIGN_OR_RETURN(first, take("gate_up", "gate", width, d_model_));
      MOE_ASSIGN_OR_RETURN(const Format up,
                           take("gate_up", "up", width, d_model_));
      if (up != first) first = Format();
    }
    MOE_ASSIGN_OR_RETURN(const Format last,
                         take("down", "down", d_model_, width));
    section["weights"] = std::string(first.name());
    if (last != first)
      section[absl::StrCat("down", kOwnFormatSuffix)] =
          std::string(last.name());
    return absl::OkStatus();
  }

  absl::Status ReadRouted() {
    if (architecture_.name == "gpt-oss") {
      Json::Value& experts = config_["experts"];
      experts["silu_slope"] = 1.702;
      experts["gate_limit"] = experts["up_limit"] = 7;
      experts["up_offset"] = 1;
    }
    return ReadNetwork("experts", "exps", count_);
  }

  absl::Status ReadShared() {
    if (!Has("ffn_down_shexp.weight")) return absl::OkStatus();
    MOE_RETURN_IF_ERROR(ReadNetwork("shared_experts", "shexp", 1));
    constexpr std::string_view kGate = "ffn_gate_inp_shexp.weight";
    if (!Has(kGate)) return absl::OkStatus();
    config_["shared_experts"]["gated"] = true;
    return Take("shared_gate.weight", kGate, {d_model_}).status();
  }

  absl::Status CheckAllTaken() const {
    const std::string block = prefix_ + "ffn_";
    for (auto at = file_.tensors().lower_bound(block);
         at != file_.tensors().end() && at->first.starts_with(block); ++at) {
      // The norm comes before the block.
      if (taken_.contains(at->first) || at->first.starts_with(block + "norm."))
        continue;
      return at->second.Error(absl::StrCat("is in the MoE block, but a ",
                                           architecture_.name,
                                           " layer has no use for it"));
    }
    return absl::OkStatus();
  }

  absl::StatusOr<StoredLayer> Assemble() {
    StoredLayer layer;
    MOE_ASSIGN_OR_RETURN(layer.config, LayerConfig::FromJson(config_));
    MOE_ASSIGN_OR_RETURN(const LayerSummary summary,
                         MoELayer::Describe(layer.config));
    for (const ParameterSpec& spec : summary.parameters) {
      const auto source = sources_.find(spec.name);
      if (source == sources_.end())
        return absl::InternalError(absl::StrCat("nothing fills ", spec.name));
      layer.parameters.push_back(Bind(spec, source->second));
    }
    return layer;
  }

  const GgufReader& file_;
  const Architecture& architecture_;
  int64_t index_;
  std::string prefix_;
  int64_t d_model_ = 0;
  int64_t count_ = 0;
  Json::Value config_;
  std::map<std::string, Source> sources_;
  std::set<std::string> taken_;
};

class GgufModel final : public PublishedModel {
 public:
  GgufModel(GgufReader file, const Architecture& architecture,
            std::vector<int64_t> layers)
      : file_(std::move(file)),
        architecture_(architecture),
        layers_(std::move(layers)) {}

  std::string Description() const override {
    return absl::StrCat(architecture_.name, " in GGUF");
  }
  std::vector<int64_t> Layers() const override { return layers_; }

  absl::StatusOr<std::vector<RoutedExperts>> Experts() const override {
    std::vector<RoutedExperts> all;
    for (const int64_t index : layers_) {
      MOE_ASSIGN_OR_RETURN(const StoredLayer layer, Layer(index));
      const std::string block = absl::StrCat("blk.", index, ".");
      all.push_back(
          RoutedExperts::Of(layer, block, {block + "ffn_down_exps.weight"}));
    }
    return all;
  }

  std::vector<std::string> DenseNames() const override {
    std::vector<std::string> names;
    for (const auto& [name, tensor] : file_.tensors()) names.push_back(name);
    return names;
  }

  absl::StatusOr<StoredDense> Dense(std::string_view name) const override {
    const auto found = file_.tensors().find(name);
    if (found == file_.tensors().end()) {
      return absl::NotFoundError(
          absl::StrCat(file_.path(), ": has no tensor \"", name, "\""));
    }
    const GgufTensor& tensor = found->second;
    MOE_ASSIGN_OR_RETURN(const Format format, tensor.CheckedFormat());
    Shape shape = tensor.shape;
    if (shape.size() == 1) shape.insert(shape.begin(), 1);
    if (shape.size() != 2 || shape.front() == 0) {
      return tensor.Error(absl::StrCat("has shape ", ShapeText(shape),
                                       ", but must be a matrix"));
    }
    return StoredDense{
        .weight = Bind({tensor.name, shape, format}, Source{tensor}),
        .quantized = format.quantized(),
        .tensors = {tensor.name}};
  }

 private:
  absl::StatusOr<StoredLayer> Describe(int64_t index) const override {
    return LayerReader(file_, architecture_, index).Read();
  }

  GgufReader file_;
  const Architecture& architecture_;
  std::vector<int64_t> layers_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<StoredModel>> OpenGguf(
    const std::filesystem::path& path) {
  MOE_ASSIGN_OR_RETURN(GgufReader file, GgufReader::Open(path));
  MOE_ASSIGN_OR_RETURN(const std::string name,
                       file.Text("general.architecture"));
  const Architecture* architecture =
      std::ranges::find(kArchitectures, name, &Architecture::name);
  if (architecture == std::end(kArchitectures)) {
    return absl::UnimplementedError(absl::StrCat(
        file.path(), ": the architecture \"", name,
        "\" is not supported; these are: ",
        absl::StrJoin(kArchitectures, ", ",
                      [](std::string* text, const Architecture& known) {
                        text->append(known.name);
                      })));
  }
  MOE_ASSIGN_OR_RETURN(const int64_t count, file.Count(name + ".block_count"));
  if (count > kMostLayers) {
    return Invalid(file.path(), ": key \"", name, ".block_count\" is ", count,
                   ", but may be at most ", kMostLayers);
  }
  // The last ones are for multi-token prediction.
  MOE_ASSIGN_OR_RETURN(const int64_t predicting,
                       file.Count(name + ".nextn_predict_layers", 0));
  std::vector<int64_t> layers;
  for (int64_t index = 0; index < count - predicting; ++index) {
    if (file.tensors().contains(
            absl::StrCat("blk.", index, ".ffn_gate_inp.weight"))) {
      layers.push_back(index);
    }
  }
  if (layers.empty()) {
    return Invalid(file.path(),
                   ": the model has no MoE layer, which would have a tensor "
                   "such as \"blk.0.ffn_gate_inp.weight\"");
  }
  return std::make_unique<GgufModel>(std::move(file), *architecture,
                                     std::move(layers));
}

}  // namespace moe::pretrained

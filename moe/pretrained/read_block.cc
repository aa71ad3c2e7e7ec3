#include "moe/pretrained/read_block.h"

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "moe/base/status.h"
#include "moe/pretrained/families.h"
#include "moe/pretrained/network.h"
#include "moe/pretrained/sources.h"

namespace moe::pretrained {
namespace {

// After the family's own name come those that transformers uses in memory, and
// writes if it is told not to convert.
std::string RouterName(const Block& block, const Json::Value& names) {
  return block.FirstOf(
      {{names["router"].asString(), "gate.weight", "router.weight"}});
}

std::string SelectionBiasName(const Block& block, const Json::Value& names) {
  return block.FirstOf(
      {{names["selection_bias"].asString(), "e_score_correction_bias",
        "gate.e_score_correction_bias",
        "gate.moe_statics.e_score_correction_bias"}});
}

// Where the layer's tensors are, and no others.
std::vector<std::string> Scopes(const Block& block, const Json::Value& names) {
  std::vector<std::string> scopes = {""};
  if (block.place().block.empty()) scopes = {"router.", "gate.", "experts."};
  for (const char* role : {"shared", "selection_bias"}) {
    if (names.isMember(role)) scopes.push_back(names[role].asString());
  }
  return scopes;
}

class BlockReader {
 public:
  BlockReader(const ModelConfig& model, const Schemes& schemes, int64_t layer,
              Block block)
      : model_(model),
        names_(model.names()),
        schemes_(schemes),
        layer_(layer),
        block_(std::move(block)) {}

  absl::StatusOr<StoredLayer> Read() {
    MOE_ASSIGN_OR_RETURN(row_, model_.RowFor(layer_));
    MOE_RETURN_IF_ERROR(ReadSizes());
    MOE_RETURN_IF_ERROR(ReadRouter());
    MOE_RETURN_IF_ERROR(ReadRouted());
    MOE_RETURN_IF_ERROR(ReadShared());
    for (const std::string& prefix : Scopes(block_, names_)) {
      MOE_RETURN_IF_ERROR(block_.CheckAllTaken(prefix, model_.family()));
    }
    absl::StatusOr<StoredLayer> layer = Assemble();
    MOE_RETURN_IF_ERROR(Within(absl::StrCat(model_.path(), ", layer ", layer_),
                               layer.status()));
    return layer;
  }

  absl::StatusOr<RoutedExperts> ReadExperts() {
    for_host_ = true;
    MOE_ASSIGN_OR_RETURN(const StoredLayer layer, Read());
    return RoutedExperts::Of(layer, block_.FullName(""), routed_tensors_);
  }

 private:
  // Those that config.json leaves out come from the router's shape.
  absl::Status ReadSizes() {
    MOE_ASSIGN_OR_RETURN(const auto d_model,
                         model_.Count("hidden_size", layer_));
    MOE_ASSIGN_OR_RETURN(const auto count, model_.Count("num_experts", layer_));
    const Json::Value identities = row_["routed"].get("identity_count", 0);
    if (!identities.isUInt() || identities.asUInt() > kMostExperts) {
      return Invalid(model_.path(), ": ", identities.asString(),
                     " is not a count of identity experts");
    }
    identities_ = identities.asInt64();
    MOE_ASSIGN_OR_RETURN(const StoredTensor router,
                         schemes_.Unpacked(block_, RouterName(block_, names_)));
    if (router.shape.size() != 2 || router.shape[0] <= identities_ ||
        router.shape[0] > kMostExperts || router.shape[1] == 0) {
      return router.Error(absl::StrCat("has shape ", ShapeText(router.shape),
                                       ", but must be [experts, hidden_size]"));
    }
    d_model_ = d_model.value_or(router.shape[1]);
    count_ = count.value_or(router.shape[0] - identities_);
    if (count_ == 0)
      return router.Error("is there, but config.json has no experts");
    return absl::OkStatus();
  }

  absl::Status ReadRouter() {
    Json::Value& router = config_["router"] = row_["router"];
    const Json::Value options = router;
    const int64_t choices = count_ + identities_;
    const std::string name = RouterName(block_, names_);
    MOE_RETURN_IF_ERROR(TakeMatrix("router.weight", name, {choices, d_model_}));
    MOE_ASSIGN_OR_RETURN(const auto hash_layers,
                         model_.Count("num_hash_layers", layer_));
    if (names_.isMember("table") &&
        (options["type"] == "hash" || layer_ < hash_layers.value_or(0) ||
         block_.Has(names_["table"].asString()))) {
      MOE_RETURN_IF_ERROR(ReadTable(router));
    } else if (options["selection_bias"].asBool()) {
      MOE_RETURN_IF_ERROR(TakeVector(
          "router.selection_bias", SelectionBiasName(block_, names_), choices));
    }
    if (names_.isMember("image_bias")) block_.Ignore(Name("image_bias"));
    ChooseRouterType(router);
    if (options["linear_bias"].asBool()) {
      MOE_RETURN_IF_ERROR(TakeVector("router.linear_bias",
                                     name.substr(0, name.rfind('.')) + ".bias",
                                     choices));
    }
    if (options["expert_scale"].asBool()) {
      MOE_RETURN_IF_ERROR(
          TakeVector("router.expert_scale", Name("expert_scale"), choices));
    }
    if (!options["input_norm"].asBool()) return absl::OkStatus();
    return TakeVector("router.input_scale", Name("input_scale"), d_model_);
  }

  absl::Status ReadTable(Json::Value& router) {
    MOE_ASSIGN_OR_RETURN(const StoredTensor table, block_.Take(Name("table")));
    const int64_t tokens = table.shape.empty() ? 1 : table.shape.front();
    const int64_t top_k = router["top_k"].asInt64();
    MOE_RETURN_IF_ERROR(table.ExpectShape({tokens, top_k}));
    if (!IsInteger(table.type)) return table.ExpectType(ElementType::kI64);
    router["type"] = "hash";
    router["vocab_size"] = tokens;
    sources_["router.table"] = {{PlainMatrix(table, tokens, top_k)}};
    return absl::OkStatus();
  }

  absl::Status ReadRouted() {
    const std::vector<std::string> others = block_.Taken();
    Json::Value& experts = config_["experts"] = row_["experts"];
    Amend(experts, row_["routed"]);
    MOE_ASSIGN_OR_RETURN(const auto latent,
                         model_.Count("moe_latent_size", layer_));
    const int64_t inner = experts.isMember("latent") ? latent.value_or(0) : 0;
    const Network network =
        Network::Routed(block_, Name("experts"),
                        ShapeOf(experts, count_, inner > 0 ? inner : d_model_));
    MOE_ASSIGN_OR_RETURN(std::optional<int64_t> width,
                         model_.Count(row_["width"].asString(), layer_));
    if (!width) {
      MOE_ASSIGN_OR_RETURN(width, network.StoredWidth(block_, schemes_));
    }
    width_ = *width;
    experts["count"] = count_;
    experts["hidden"] = width_;
    MOE_RETURN_IF_ERROR(
        network.Take(block_, schemes_, width_, "experts", sources_));
    network.IgnoreExperts(block_, count_, identities_);
    routed_tensors_ = block_.Taken();
    std::erase_if(routed_tensors_, [&](const std::string& name) {
      return std::ranges::binary_search(others, name);
    });
    if (inner > 0) {
      MOE_RETURN_IF_ERROR(TakeMatrix("experts.latent_down", Name("latent_down"),
                                     {inner, d_model_}));
      MOE_RETURN_IF_ERROR(TakeMatrix("experts.latent_up", Name("latent_up"),
                                     {d_model_, inner}));
    }
    if (!experts.get("output_bias", false).asBool()) return absl::OkStatus();
    return TakeVector("experts.output_bias", Name("output_bias"), d_model_);
  }

  // The width of all the shared experts together; 0 if there are none.
  absl::StatusOr<int64_t> SharedWidth(const Network& network) {
    const Json::Value size = row_["shared_size"];
    if (size.isNull()) return 0;
    if (size == "one") return width_;
    MOE_ASSIGN_OR_RETURN(
        const auto given,
        model_.Count(
            size == "count" ? "n_shared_experts" : "shared_intermediate_size",
            layer_));
    if (given && size != "stored")
      return *given * (size == "count" ? width_ : 1);
    return network.IsIn(block_) ? network.StoredWidth(block_, schemes_) : 0;
  }

  absl::Status ReadShared() {
    Json::Value shared = row_["experts"];
    Amend(shared, row_["shared"]);
    const Network network =
        Network::Shared(block_, Name("shared_layout"), Name("shared"),
                        ShapeOf(shared, 0, d_model_));
    MOE_ASSIGN_OR_RETURN(const int64_t width, SharedWidth(network));
    if (width == 0 || width_ == 0) return absl::OkStatus();
    MOE_RETURN_IF_ERROR(
        network.Take(block_, schemes_, width, "shared_experts", sources_));
    const bool counted = row_["shared_size"] != "width" && width % width_ == 0;
    shared["count"] = counted ? width / width_ : 1;
    shared["hidden"] = counted ? width_ : width;
    config_["shared_experts"] = shared;
    if (row_["average"].asBool() && !for_host_) HalveOutput();
    if (!shared["gated"].asBool()) return absl::OkStatus();
    return TakeMatrix("shared_gate.weight", Name("shared_gate"), {1, d_model_});
  }

  void HalveOutput() {
    for (const char* name : {"experts.down", "shared_experts.down"}) {
      for (Piece& piece : sources_[name]) piece.matrix.factor = 0.5;
    }
  }

  // Of those of the branch's matrices that it has.
  Format FormatOf(const std::string& branch,
                  std::span<const char* const> names) const {
    std::vector<const Source*> matrices;
    for (const char* name : names) {
      const auto found = sources_.find(absl::StrCat(branch, ".", name));
      if (found != sources_.end()) matrices.push_back(&found->second);
    }
    return ExactFormat(matrices);
  }

  // The first matrix gives the section its format; `down` may have another.
  void ChooseFormat(const std::string& branch) {
    if (!config_.isMember(branch)) return;
    Format first = FormatOf(branch, {{"gate_up", "up"}});
    // Beside quantised experts, the latent projections are f32.
    if (!first.quantized())
      first = FormatOf(branch, {{"gate_up", "up", "latent_down", "latent_up"}});
    const Format down = FormatOf(branch, {{"down"}});
    Json::Value& section = config_[branch];
    section["weights"] = std::string(first.name());
    if (down.name() != first.name())
      section[absl::StrCat("down", kOwnFormatSuffix)] =
          std::string(down.name());
    section["scale_group"] =
        first.quantized() && down.quantized()
            ? std::gcd(first.scale_group, down.scale_group)
            : (down.quantized() ? down : first).scale_group;
  }

  absl::StatusOr<StoredLayer> Assemble() {
    config_["d_model"] = d_model_;
    ChooseFormat("experts");
    ChooseFormat("shared_experts");
    StoredLayer layer;
    MOE_ASSIGN_OR_RETURN(layer.config, LayerConfig::FromJson(config_));
    MOE_ASSIGN_OR_RETURN(const LayerSummary summary,
                         MoELayer::Describe(layer.config));
    for (const ParameterSpec& spec : summary.parameters) {
      auto source = sources_.extract(spec.name);
      if (!source)
        return absl::InternalError(absl::StrCat("nothing fills ", spec.name));
      layer.parameters.push_back(Bind(spec, std::move(source.mapped())));
    }
    if (sources_.empty()) return layer;
    return absl::InternalError(
        absl::StrCat("nothing takes ", sources_.begin()->first));
  }

  absl::Status TakeMatrix(const std::string& parameter, const std::string& name,
                          MatrixShape shape) {
    MOE_ASSIGN_OR_RETURN(const Matrix matrix,
                         schemes_.Take(block_, name, shape));
    sources_[parameter] = {{matrix}};
    return absl::OkStatus();
  }

  absl::Status TakeVector(const std::string& parameter, const std::string& name,
                          int64_t length) {
    MOE_ASSIGN_OR_RETURN(const StoredTensor tensor, block_.Take(name));
    if (tensor.shape != Shape{1, length})
      MOE_RETURN_IF_ERROR(tensor.ExpectShape({length}));
    MOE_ASSIGN_OR_RETURN(const Matrix matrix, FloatMatrix(tensor, 1, length));
    sources_[parameter] = {{matrix}};
    return absl::OkStatus();
  }

  static NetworkShape ShapeOf(const Json::Value& options, int64_t count,
                              int64_t d_model) {
    return {count, d_model, options["type"] == "swiglu",
            options["bias"].asBool()};
  }

  std::string Name(const char* role) const { return names_[role].asString(); }

  const ModelConfig& model_;
  const Json::Value& names_;
  const Schemes& schemes_;
  int64_t layer_;
  Block block_;
  Json::Value row_;
  int64_t d_model_ = 0;
  int64_t count_ = 0;
  int64_t identities_ = 0;
  int64_t width_ = 0;
  Json::Value config_;
  Sources sources_;
  bool for_host_ = false;  // Which combines the branches itself.
  std::vector<std::string> routed_tensors_;
};

}  // namespace

void ChooseRouterType(Json::Value& router) {
  const Json::Value options = router;
  const double groups = options.get("node_groups", 1).asDouble();
  const double kept = options.get("max_nodes_per_token", groups).asDouble();
  const bool grouped = groups > 1 && kept != groups;
  if (!grouped) {
    for (const char* key :
         {"node_groups", "max_nodes_per_token", "group_score"}) {
      router.removeMember(key);
    }
  }
  const bool bias = options["selection_bias"].asBool();
  const bool softmax = options["score"] == "softmax";
  if (options.isMember("type")) {
    router.removeMember("selection_bias");
  } else if (softmax && !bias && !grouped) {
    router["type"] = "softmax_top_k";
    router.removeMember("score");
  } else {
    router["type"] = softmax || grouped ? "node_limited" : "sigmoid_aux_free";
    router["selection_bias"] = bias;
  }
}

bool IsSparse(const Block& block, const Json::Value& names) {
  return block.HasAnyUnder("experts.") || block.HasAnyUnder("switch_mlp.") ||
         block.Has(Schemes::ElementsName(block, RouterName(block, names))) ||
         // A dense block has tensors of these names too, but only in "mlp.".
         (block.place().block == names["block"].asString() &&
          Network::Routed(block, names["experts"].asString(), {.count = 1})
              .IsIn(block));
}

std::set<std::string> ShardsOf(const Block& block, const Json::Value& names) {
  std::set<std::string> files;
  for (const std::string& prefix : Scopes(block, names))
    files.merge(block.ShardsUnder(prefix));
  return files;
}

absl::StatusOr<StoredLayer> ReadBlock(const ModelConfig& model,
                                      const Schemes& schemes, int64_t layer,
                                      Block block) {
  return BlockReader(model, schemes, layer, std::move(block)).Read();
}

absl::StatusOr<RoutedExperts> ReadRoutedExperts(const ModelConfig& model,
                                                const Schemes& schemes,
                                                int64_t layer, Block block) {
  return BlockReader(model, schemes, layer, std::move(block)).ReadExperts();
}

}  // namespace moe::pretrained

// Folders as users have them, and folders that must be refused: each is a
// golden case with one change.

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "moe/base/status.h"
#include "moe/config/json.h"
#include "moe/pretrained/open_model.h"
#include "tests/io/files.h"
#include "tests/kit/matchers.h"

namespace moe {
namespace {

namespace fs = std::filesystem;
using files::RawTensor;
using files::RawTensors;
using ::testing::ElementsAre;

constexpr char kLfsPointer[] =
    "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n";

fs::path CasePath(const std::string& name) {
  return "tests/pretrained/cases/" + name;
}

absl::StatusOr<MoELayer> Load(const fs::path& path, int64_t index = 1) {
  MOE_ASSIGN_OR_RETURN(const auto model, OpenModel(path));
  MOE_ASSIGN_OR_RETURN(const StoredLayer stored, model->Layer(index));
  return stored.Load();
}

// Differs if the config or any value does.
std::string Fingerprint(const absl::StatusOr<MoELayer>& layer) {
  if (!layer.ok()) return layer.status().ToString();
  std::string values;
  for (int64_t i = 0; i < layer->parameters().size(); ++i) {
    values += RawTensor::Floats({}, layer->parameters()[i].ToFloats()).bytes;
  }
  return absl::StrCat(ToJsonText(layer->config().ToJson()),
                      std::hash<std::string>()(values));
}

RawTensor Counting(const Shape& shape) {
  std::vector<float> values(StoredTensor{.shape = shape}.size());
  std::iota(values.begin(), values.end(), 0.0F);
  return RawTensor::Floats(shape, values);
}

struct Model {
  explicit Model(const std::string& name)
      : original(CasePath(name)),
        config(ReadJsonFile(original / "config.json").value()),
        tensors(files::ReadTensors(original / "model.safetensors")) {}

  fs::path Save() const {
    fs::path folder = files::NewFolder();
    files::Write(folder / "config.json", ToJsonText(config));
    files::WriteTensors(folder / "model.safetensors", tensors);
    return folder;
  }

  // A shard "model-<layer>.safetensors" for each of layers 1 and 2.
  fs::path SaveSharded() {
    config["num_hidden_layers"] = 3;
    fs::path folder = Save();
    fs::remove(folder / "model.safetensors");
    Json::Value index;
    for (const std::string layer : {"1", "2"}) {
      const RawTensors shard = Renamed("layers.1", "layers." + layer);
      const std::string file = "model-" + layer + ".safetensors";
      files::WriteTensors(folder / file, shard);
      for (const auto& [name, tensor] : shard) index["weight_map"][name] = file;
    }
    files::Write(folder / "model.safetensors.index.json", ToJsonText(index));
    return folder;
  }

  RawTensors Renamed(const std::string& from, const std::string& to) const {
    RawTensors renamed;
    for (const auto& [name, tensor] : tensors)
      renamed[absl::StrReplaceAll(name, {{from, to}})] = tensor;
    return renamed;
  }

  void ExpectUnchanged(const fs::path& path, int64_t index = 1) const {
    EXPECT_EQ(Fingerprint(Load(path, index)), Fingerprint(Load(original)));
  }

  fs::path original;
  Json::Value config;
  RawTensors tensors;
};

absl::StatusOr<MoELayer> LoadWith(const std::string& name,
                                  const std::string& key,
                                  const std::string& value) {
  Model model(name);
  model.config[key] = ParseJson(value).value();
  return Load(model.Save());
}

TEST(Folders, TheHuggingFaceCacheAndAnyOfItsPaths) {
  const Model model("mixtral");
  const fs::path root = files::NewFolder();
  const fs::path snapshot = root / "snapshots/abc";
  fs::create_directories(snapshot);
  fs::create_directories(root / "snapshots/older");
  files::Write(root / "refs/main", "abc");
  for (const std::string name : {"config.json", "model.safetensors"}) {
    files::Write(root / "blobs" / name.substr(0, 3),
                 files::Read(model.original / name));
    fs::create_symlink("../../blobs/" + name.substr(0, 3), snapshot / name);
  }
  for (const fs::path& path : {root, snapshot, snapshot / "config.json",
                               snapshot / "model.safetensors"}) {
    model.ExpectUnchanged(path);
  }
  fs::rename(root / "blobs/mod", root / "blobs/mod.incomplete");
  EXPECT_REFUSED(Load(root), "the download is unfinished");
  fs::remove(snapshot / "model.safetensors");
  EXPECT_REFUSED(Load(root), "unfinished download, " +
                                 (root / "blobs/mod.incomplete").string());
}

TEST(Folders, OnlyTheNeededShardsMatter) {
  Model model("mixtral");
  const fs::path folder = model.SaveSharded();
  const fs::path other = folder / "model-1.safetensors";
  fs::resize_file(other, fs::file_size(other) - 1);
  model.ExpectUnchanged(folder, 2);
  EXPECT_REFUSED(Load(folder, 1), "model-1.safetensors: truncated");
  files::Write(other, kLfsPointer);
  model.ExpectUnchanged(folder, 2);
  EXPECT_REFUSED(Load(folder, 1), "model-1.safetensors: a Git LFS pointer");
  fs::remove(other);
  model.ExpectUnchanged(folder, 2);
  EXPECT_REFUSED(Load(folder, 1),
                 "has no model-1.safetensors, the shard that holds");
  EXPECT_REFUSED(Load(folder, 0),
                 "layer 0 is not an MoE layer; the MoE layers are 1-2");
  fs::remove(folder / "model.safetensors.index.json");
  model.ExpectUnchanged(folder, 2);
}

TEST(Folders, SayWhatIsThereInstead) {
  const fs::path folder = Model("mixtral").Save();
  fs::rename(folder / "model.safetensors", folder / "pytorch_model.bin");
  EXPECT_REFUSED(Load(folder), "the weights are in pytorch_model.bin");
  files::Write(folder / "config.json", kLfsPointer);
  EXPECT_REFUSED(Load(folder), "config.json: a Git LFS pointer");
  fs::remove(folder / "config.json");
  EXPECT_REFUSED(Load(folder), "config.json: No such file");
}

TEST(Folders, NoNameLeadsOutside) {
  const fs::path other = Model("mixtral").Save();
  const std::string beside = "../" + other.filename().string();
  const fs::path folder = Model("mixtral").SaveSharded();
  for (const std::string& shard :
       {(other / "model.safetensors").string(), beside + "/model.safetensors",
        "./x/../" + beside + "/model.safetensors", std::string(".."),
        std::string("..\0/x", 5), std::string()}) {
    Json::Value index;
    index["weight_map"]["a"] = shard;
    files::Write(folder / "model.safetensors.index.json", ToJsonText(index));
    EXPECT_REFUSED(Load(folder), "not a file in this folder") << shard;
  }
  const fs::path cache = files::NewFolder();
  fs::create_directories(cache / "snapshots/abc");
  for (const std::string& revision : {"../" + beside, other.string()}) {
    files::Write(cache / "refs/main", revision);
    EXPECT_REFUSED(Load(cache), "config.json: No such file") << revision;
  }
}

TEST(Folders, TowersPredictionHeadsAndDenseLayersAreNotMoELayers) {
  Model model("deepseek_v3");
  const RawTensors own = model.tensors;
  for (const char* prefix :
       {"visual.layers.0", "mtp.layers.0", "model.layers.2"}) {
    model.tensors.merge(Model("deepseek_v3").Renamed("model.layers.1", prefix));
  }
  model.tensors["model.layers.0.mlp.gate_proj.weight"] = own.begin()->second;
  EXPECT_THAT(OpenModel(model.Save()).value()->Layers(), ElementsAre(1));
}

TEST(Folders, HaveALimitOnLayers) {
  Model model("mixtral");
  model.config["num_hidden_layers"] = 5000;
  model.tensors = model.Renamed("layers.1", "layers.4095");
  model.ExpectUnchanged(model.Save(), 4095);
  model.tensors = model.Renamed("layers.4095", "layers.4096");
  EXPECT_REFUSED(OpenModel(model.Save()), "at most 4096 layers");
}

TEST(Folders, ADecodersLayersFollowTheEncoders) {
  Model model("switch_transformers");
  model.tensors.merge(
      model.Renamed("encoder.block.1.layer.1", "decoder.block.1.layer.2"));
  EXPECT_THAT(OpenModel(model.Save()).value()->Layers(), ElementsAre(1, 3));
  model.ExpectUnchanged(model.Save(), 3);
}

TEST(Configs, AsPythonAndEditorsWriteThem) {
  Model model("deepseek_v3");
  model.config["num_local_experts"] =
      std::exchange(model.config["n_routed_experts"], {});
  model.config["moe_topk"] = 3.0;
  model.config["quantization_config"] = Json::nullValue;
  model.config["model_type"] = "kimi_k2";
  const std::string text =
      "\xEF\xBB\xBF{\"model_type\": \"kimi_k25\", \"hidden_size\": 7,\r\n"
      "\"limit\": [0.0, Infinity], \"text_config\": " +
      ToJsonText(model.config) + "}";
  const fs::path folder = model.Save();
  files::Write(folder / "config.json", text);
  model.ExpectUnchanged(folder);
}

TEST(Configs, SizesThatAreLeftOutComeFromTheTensors) {
  for (const char* name : {"qwen2_moe", "deepseek_v2", "gpt_oss",
                           "granitemoeshared", "gpt_oss-mxfp4"}) {
    Model model(name);
    for (const char* key :
         {"hidden_size", "num_experts", "num_local_experts", "n_routed_experts",
          "intermediate_size", "moe_intermediate_size", "n_shared_experts",
          "shared_expert_intermediate_size", "shared_intermediate_size"}) {
      model.config.removeMember(key);
    }
    model.ExpectUnchanged(model.Save());
  }
}

TEST(Configs, NullTurnsAnOptionOff) {
  EXPECT_EQ(
      LoadWith("deepseek_v3", "n_group", "null").value().config().router.type,
      "sigmoid_aux_free");
  EXPECT_FALSE(LoadWith("deepseek_v3", "norm_topk_prob", "null")
                   .value()
                   .router()
                   .gating()
                   .normalize);
  EXPECT_EQ(LoadWith("mimo_v2_flash", "routed_scaling_factor", "null")
                .value()
                .router()
                .gating()
                .scale,
            1);
  for (const char* none : {"null", "0", "Infinity"}) {
    EXPECT_FALSE(LoadWith("hy_v4", "swiglu_limit", none)
                     .value()
                     .config()
                     .experts.options.isMember("up_limit"));
  }
  Model dbrx("dbrx");
  dbrx.config["ffn_config"]["moe_normalize_expert_weights"] = Json::nullValue;
  EXPECT_FALSE(Load(dbrx.Save()).value().router().gating().normalize);
}

TEST(Configs, ALayerMayHaveItsOwnValues) {
  EXPECT_EQ(LoadWith("mixtral", "per_layer_config",
                     R"({"01": {"num_experts_per_tok": 5}})")
                .value()
                .top_k(),
            5);
  EXPECT_REFUSED(LoadWith("hunyuan_v1_moe", "moe_topk", "[2]"),
                 "must have a value for layer 1");
}

TEST(Configs, AnUnknownValueIsNamed) {
  const std::string cases[][3] = {
      {"model_type", R"("deepseek_v9")", "unknown model_type \"deepseek_v9\""},
      {"model_type", R"("inkling_text")",
       "the family inkling is not supported"},
      {"model_type", "null", "has no model_type"},
      {"hidden_act", R"("gelu")", "hidden_act: unknown activation \"gelu\""},
      {"scoring_func", R"("softmax")",
       "scoring_func of deepseek_v3: unknown value \"softmax\""},
      {"topk_method", R"("greedy")", "topk_method"},
      {"norm_topk_prob", R"("yes")", "norm_topk_prob is \"yes\""},
      {"routed_scaling_factor", "NaN", "routed_scaling_factor is NaN"},
      {"num_experts_per_tok", "0", "num_experts_per_tok is 0"},
      {"num_experts_per_tok", "9", "top_k is 9"},
      {"n_group", "3", "must divide the 8 experts"},
      {"num_experts", "7",
       "n_routed_experts is 8, but must agree with num_experts"},
      {"n_routed_experts", "0", "config.json has no experts"},
      {"hidden_size", "-1", "hidden_size is -1"},
      {"hidden_size", "25", "has shape [8, 24], but must be [8, 25]"},
      {"n_shared_experts", "0",
       "shared_experts.down_proj.weight\" is in the MoE block"},
      {"quantization_config", R"({"quant_method": "awq"})",
       "quant_method is \"awq\""},
      {"quantization_config",
       R"({"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"})",
       "format is \"nvfp4-pack-quantized\""},
  };
  for (const auto& [key, value, message] : cases) {
    EXPECT_REFUSED(LoadWith("deepseek_v3", key, value), message);
  }
}

// Whichever tensor is missing, misshapen or stray, the error has its name.
TEST(Tensors, NoneGoesUnchecked) {
  for (const char* name :
       {"deepseek_v3", "gpt_oss", "gemma4", "granitemoeshared", "qwen2_moe",
        "dbrx", "deepseek_v4_hash", "deepseek_v3-fp8", "gpt_oss-mxfp4",
        "qwen3_moe-int4_asymmetric"}) {
    const Model whole(name);
    for (const auto& [key, tensor] : whole.tensors) {
      // One expert stands for all, and nothing needs a weight_shape.
      const size_t expert = key.find("experts.");
      if (key.ends_with("_shape") ||
          (expert != std::string::npos && key[expert + 8] >= '1' &&
           key[expert + 8] <= '9'))
        continue;
      Model model = whole;
      model.tensors.erase(key);
      EXPECT_REFUSED(Load(model.Save()), "has no tensor \"" + key + "\"");
      model.tensors[key] = tensor;
      model.tensors[key].shape.insert(model.tensors[key].shape.begin(), 2);
      model.tensors[key].bytes += tensor.bytes;
      EXPECT_REFUSED(Load(model.Save()), "\"" + key + "\" has shape");
      model.tensors[key] = model.tensors[key + "_more"] = tensor;
      EXPECT_REFUSED(Load(model.Save()),
                     "\"" + key + "_more\" is in the MoE block");
    }
  }
}

TEST(Tensors, MayHaveTheNamesThatTransformersUsesInMemory) {
  Model model("minimax_m2");
  model.tensors = model.Renamed("block_sparse_moe", "mlp");
  model.tensors = model.Renamed("mlp.e_score", "mlp.gate.e_score");
  model.ExpectUnchanged(model.Save());
}

TEST(Tensors, MixedTypesAreWidenedNotRounded) {
  Model model("mixtral");
  RawTensor& first =
      model.tensors.at("model.layers.1.block_sparse_moe.experts.0.w2.weight");
  first.type = ElementType::kF16;
  first.bytes = std::string(first.bytes.size() / 2, '\x3C');
  std::vector<float> expected = Load(model.original)
                                    ->parameters()
                                    .Find("experts.down")
                                    .value()
                                    ->ToFloats();
  std::fill_n(expected.begin(), 24 * 7, 1 + 0x3C / 1024.0F);
  EXPECT_EQ(
      Load(model.Save())->parameters().Find("experts.down").value()->ToFloats(),
      expected);
}

// Several bands, odd edges, and threads that share each expert's matrix.
TEST(Tensors, LargeTransposedAndInterleavedMatricesKeepEveryValue) {
  constexpr int64_t kWidth = 150;
  constexpr int64_t kRows = 2 * 77;
  Model model("gpt_oss");
  model.config["hidden_size"] = kWidth;
  model.config["intermediate_size"] = kRows / 2;
  const auto put = [&](const std::string& name, const Shape& shape) {
    model.tensors.at("model.layers.1.mlp." + name) = Counting(shape);
  };
  put("router.weight", {8, kWidth});
  put("experts.gate_up_proj", {8, kWidth, kRows});
  put("experts.gate_up_proj_bias", {8, kRows});
  put("experts.down_proj", {8, kRows / 2, kWidth});
  put("experts.down_proj_bias", {8, kWidth});
  StoredLayer stored = OpenModel(model.Save()).value()->Layer(1).value();
  stored.config.backend.threads = 5;
  const std::vector<float> values =
      stored.Load()->parameters().Find("experts.gate_up").value()->ToFloats();
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    const int64_t row = i / kWidth % kRows;
    const int64_t column = row % (kRows / 2) * 2 + row / (kRows / 2);
    ASSERT_EQ(values[i],
              (i / kWidth / kRows * kWidth + i % kWidth) * kRows + column)
        << i;
  }
}

TEST(Tensors, ASquareMatrixLiesTheSameWayRoundAsItsPartner) {
  Model model("qwen3_vl_moe");
  model.config["text_config"]["moe_intermediate_size"] = 12;
  const auto second_weight = [&](const Shape& down) {
    const std::string experts = "model.language_model.layers.1.mlp.experts.";
    model.tensors.at(experts + "gate_up_proj") = Counting({8, 24, 24});
    model.tensors.at(experts + "down_proj") = Counting(down);
    return Load(model.Save())
        ->parameters()
        .Find("experts.gate_up")
        .value()
        ->ToFloats()[1];
  };
  EXPECT_EQ(second_weight({8, 24, 12}), 1);
  EXPECT_EQ(second_weight({8, 12, 24}), 24);
}

// transformers takes only whole tiles, but DeepSeek pads the last ones.
TEST(Tensors, Fp8TilesAtTheEdgesMayBePartial) {
  Model model("deepseek_v3-fp8");
  model.config["quantization_config"]["weight_block_size"] =
      ParseJson("[40, 40]").value();
  for (auto& [name, tensor] : model.tensors) {
    if (tensor.type != ElementType::kF8E4M3) continue;
    tensor.bytes.assign(tensor.bytes.size(), '\x38');  // 1.0
    const bool down = tensor.shape[0] == 96;
    model.tensors.at(name + "_scale_inv") =
        RawTensor::Floats(down ? Shape{3, 2} : Shape{2, 3}, {1, 2, 3, 4, 5, 6});
  }
  const MoELayer layer = Load(model.Save()).value();
  EXPECT_EQ(layer.config().experts.weights, (Format{Format::Type::kFp8, 40}));
  const std::vector<float> values =
      layer.parameters().Find("experts.gate_up").value()->ToFloats();
  for (size_t i = 0; i < values.size(); ++i) {
    ASSERT_EQ(values[i], 1 + i / 96 % 64 / 40 * 3 + i % 96 / 40) << i;
  }
}

}  // namespace
}  // namespace moe

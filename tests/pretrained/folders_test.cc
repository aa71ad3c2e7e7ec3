// Folders as users have them, and folders that must be refused: each is a
// golden case with one change.

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <numeric>
#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "moe/config/json.h"
#include "moe/pretrained/open_model.h"
#include "tests/io/files.h"
#include "tests/kit/matchers.h"
#include "tests/pretrained/model.h"

namespace moe {
namespace {

using ::testing::ElementsAre;

constexpr char kLfsPointer[] =
    "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n";

RawTensor Counting(const Shape& shape) {
  std::vector<float> values(StoredTensor{.shape = shape}.size());
  std::iota(values.begin(), values.end(), 0.0F);
  return RawTensor::Floats(shape, values);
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

TEST(Folders, TheIndexAloneSaysWhichShardsALayerNeeds) {
  for (const char* name : {"granitemoeshared", "kolibri1", "gemma4"}) {
    const Model model(name);
    const fs::path folder = model.Save();
    fs::remove(folder / "model.safetensors");
    Json::Value index;
    index["weight_map"]["model.layers.1.self_attn.q_proj.weight"] = "attention";
    std::vector<std::string> needed;
    for (const auto& [tensor, unused] : model.tensors)
      index["weight_map"][tensor] = needed.emplace_back("for " + tensor);
    files::Write(folder / "model.safetensors.index.json", ToJsonText(index));
    EXPECT_THAT(ShardsOfLayer(folder, {}).value(),
                testing::ElementsAreArray(needed));
    EXPECT_REFUSED(ShardsOfLayer(folder, 0), "the MoE layers are 1");
  }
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

// Whichever tensor is missing, misshapen or stray, the error has its name.
TEST(Tensors, NoneGoesUnchecked) {
  for (const char* name :
       {"deepseek_v3", "gpt_oss", "gemma4", "granitemoeshared", "qwen2_moe",
        "dbrx", "deepseek_v4_hash", "deepseek_v3-fp8", "gpt_oss-mxfp4",
        "qwen3_moe-int4_asymmetric", "qwen3_moe-awq", "qwen3_moe-gptq_desc_act",
        "qwen3_moe-nvfp4", "qwen3_moe-nvfp4_modelopt", "qwen2_moe-mlx_f16"}) {
    const Model whole(name);
    for (const auto& [key, tensor] : whole.tensors) {
      // One expert stands for all, and nothing needs a weight_shape or the
      // activations' scales.
      const size_t expert = key.find("experts.");
      if (key.ends_with("_shape") || absl::StrContains(key, ".input_") ||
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

// The values of every parameter, as `change` has the layer loaded.
std::vector<std::vector<float>> ValuesWith(
    const fs::path& path, const std::function<void(LayerConfig&)>& change) {
  const StoredLayer stored = OpenModel(path).value()->Layer(1).value();
  LayerConfig config = stored.config;
  change(config);
  const MoELayer layer = stored.Load(config).value();
  std::vector<std::vector<float>> values;
  for (int64_t i = 0; i < layer.parameters().size(); ++i)
    values.push_back(layer.parameters()[i].ToFloats());
  return values;
}

TEST(Formats, AskingForTheStoredOneKeepsEveryValue) {
  for (const char* name :
       {"deepseek_v3-int4", "deepseek_v3-fp8", "deepseek_v4-fp4",
        "mixtral-fp8_rows", "gpt_oss-mxfp4", "deepseek_v3-alternate"}) {
    const auto stored = ValuesWith(CasePath(name), [](LayerConfig&) {});
    EXPECT_TRUE(stored == ValuesWith(CasePath(name),
                                     [](LayerConfig& config) {
                                       EXPECT_OK(config.SetWeights(
                                           config.experts.weights.name()));
                                     }))
        << name;
    // By name alone, which leaves out the scale group.
    EXPECT_TRUE(stored ==
                ValuesWith(CasePath(name),
                           [](LayerConfig& config) {
                             for (Format* format :
                                  {&config.experts.weights,
                                   &config.shared_experts.weights.emplace(
                                       config.shared_experts.weights.value_or(
                                           Format()))})
                               *format = *Format::FromName(format->name());
                           }))
        << name;
  }
}

TEST(Formats, EachMatrixKeepsItsOwn) {
  Model model("deepseek_v3-int4");
  const auto before = ValuesWith(model.original, [](LayerConfig&) {});
  const std::vector<float> down = Load(model.original)
                                      ->parameters()
                                      .Find("experts.down")
                                      .value()
                                      ->ToFloats();
  std::erase_if(model.tensors, [](const auto& entry) {
    return absl::StrContains(entry.first, ".experts.") &&
           absl::StrContains(entry.first, "down_proj");
  });
  for (int64_t expert = 0; expert < 4; ++expert) {
    const auto first = down.begin() + expert * 96 * 64;
    model.tensors[absl::StrCat("model.layers.1.mlp.experts.", expert,
                               ".down_proj.weight")] =
        RawTensor::Floats({96, 64}, {first, first + int64_t{96} * 64});
  }
  const fs::path folder = model.Save();
  const ExpertsConfig experts = Load(folder)->config().experts;
  EXPECT_EQ(experts.weights.name(), "int4_grouped");
  EXPECT_EQ(experts.options["down_weights"], "f32");
  EXPECT_TRUE(ValuesWith(folder, [](LayerConfig&) {}) == before);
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
  EXPECT_EQ(layer.config().experts.weights.name(), "fp8");
  EXPECT_EQ(layer.config().experts.weights.scale_group, 40);
  const std::vector<float> values =
      layer.parameters().Find("experts.gate_up").value()->ToFloats();
  for (size_t i = 0; i < values.size(); ++i) {
    ASSERT_EQ(values[i], 1 + i / 96 % 64 / 40 * 3 + i % 96 / 40) << i;
  }
}

}  // namespace
}  // namespace moe

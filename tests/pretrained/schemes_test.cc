// Ways of quantising: what is refused, and what falls back on f32. The golden
// cases check the values of the rest.

#include <string>
#include <utility>
#include <vector>

#include "moe/io/layer_file.h"
#include "tests/pretrained/model.h"

namespace moe {
namespace {

std::vector<float> ValuesOf(const MoELayer& layer, const char* name) {
  return layer.parameters().Find(name).value()->ToFloats();
}

TEST(Schemes, ThoseThatCannotBeReadAreRefusedByName) {
  const std::pair<const char*, const char*> cases[] = {
      {R"({"quant_method": "bitsandbytes"})", "is \"bitsandbytes\""},
      {R"({"quant_method": "awq", "version": "GEMV"})", "version is \"GEMV\""},
      {R"({"quant_method": "awq", "bits": 3})", "bits is 3"},
      {R"({"quant_method": "gptq", "bits": 3})", "bits is 3"},
      {R"({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"})",
       "checkpoint_format is \"marlin\""},
      {R"({"quant_method": "gptq", "bits": 4, "rotation": "hadamard"})",
       "rotation is \"hadamard\""},
      {R"({"quant_method": "gptq", "bits": 4, "group_size": 0})",
       "group_size: 0"},
      {R"({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"})",
       "quant_algo is \"W4A8_AWQ\""},
      {R"({"quant_method": "compressed-tensors", "format": "marlin-24"})",
       "format is \"marlin-24\""},
      {R"({"bits": 4, "lm_head": {"bits": 7}})", "lm_head: bits is 7"},
      {R"({"bits": 4, "mode": "ternary"})", "mode is \"ternary\""},
      {"null", "needs a quantization_config with the quant_method awq"}};
  Model model("qwen3_moe-awq");
  for (const auto& [config, message] : cases) {
    model.config["quantization_config"] = ParseJson(config).value();
    EXPECT_REFUSED(Load(model.Save()), message);
  }
}

TEST(Schemes, GptqsGroupsMustBeAsItsConfigSays) {
  Model model("qwen3_moe-gptq_desc_act");
  model.config["quantization_config"]["desc_act"] = false;
  EXPECT_REFUSED(Load(model.Save()), "but without desc_act it must be in");
  model.config["quantization_config"]["desc_act"] = true;
  model.tensors.at("model.layers.1.mlp.experts.2.up_proj.g_idx").bytes[0] = 3;
  EXPECT_REFUSED(Load(model.Save()),
                 "g_idx\" puts column 0 in group 3, but there are 3 groups");
}

TEST(Schemes, AGptqModuleMayHaveOtherBitsAndGroupsThanTheConfig) {
  Model model("qwen3_moe-gptq");
  model.config["quantization_config"]["bits"] = 8;
  model.config["quantization_config"]["group_size"] = 128;
  model.ExpectUnchanged(model.Save());
}

TEST(Schemes, WidthsComeFromPackedTensorsIfTheConfigLacksThem) {
  for (const char* name : {"qwen3_moe-awq", "qwen3_moe-gptq", "qwen3_moe-nvfp4",
                           "qwen2_moe-mlx_f16"}) {
    Model model(name);
    model.config.removeMember("hidden_size");
    model.config.removeMember("moe_intermediate_size");
    model.ExpectUnchanged(model.Save());
  }
}

TEST(Schemes, MlxsOwnSectionComesBeforeTheOriginalModels) {
  Model model("gpt_oss-mlx_mxfp4");
  model.config["quantization"] = model.config["quantization_config"];
  model.config["quantization_config"] =
      ParseJson(R"({"quant_method": "bitsandbytes"})").value();
  model.ExpectUnchanged(model.Save());
}

TEST(Schemes, ScalesOfF32KeepTheirValuesInF32) {
  for (const char* name : {"qwen3_moe-awq", "deepseek_v3-mlx_mixed"}) {
    Model model(name);
    for (auto& [key, tensor] : model.tensors) {
      if (!key.ends_with(".scales") && !key.ends_with(".biases")) continue;
      tensor = RawTensor::Floats(
          tensor.shape,
          files::Values(model.original / "model.safetensors", key));
    }
    const MoELayer wide = Load(model.Save()).value();
    const MoELayer narrow = Load(model.original).value();
    EXPECT_EQ(wide.config().experts.weights.name(), "f32");
    for (const char* matrix : {"experts.gate_up", "experts.down"})
      EXPECT_EQ(ValuesOf(wide, matrix), ValuesOf(narrow, matrix)) << name;
  }
}

TEST(Schemes, ALayerFileKeepsWhatWasLoaded) {
  for (const char* name :
       {"qwen3_moe-awq", "qwen3_moe-nvfp4", "deepseek_v3-mlx_mixed"}) {
    const fs::path path = files::NewFolder() / "layer";
    const absl::StatusOr<MoELayer> layer = Load(CasePath(name));
    ASSERT_OK(SaveLayer(layer.value(), path));
    EXPECT_EQ(Fingerprint(Load(path, 0)), Fingerprint(layer)) << name;
  }
}

TEST(Schemes, DeepSeekV41RoutesEveryTokenAsText) {
  Model model("deepseek_v4-fp4");
  model.config["model_type"] = "deepseek_v41";
  for (const auto& [name, tensor] : RawTensors(model.tensors)) {
    if (name.ends_with("gate.bias")) model.tensors[name + "_vl"] = tensor;
  }
  model.ExpectUnchanged(model.Save());
  model.config["gate_temp"] = 2;
  EXPECT_REFUSED(Load(model.Save()), "gate_temp is 2");
}

}  // namespace
}  // namespace moe

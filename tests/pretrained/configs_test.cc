// What a model's config.json may say: each is a golden case with one change.

#include <filesystem>
#include <string>
#include <utility>
#include <vector>

#include "moe/config/json.h"
#include "moe/pretrained/families.h"
#include "tests/io/files.h"
#include "tests/kit/matchers.h"
#include "tests/pretrained/model.h"

namespace moe {
namespace {

absl::StatusOr<MoELayer> LoadWith(const std::string& name,
                                  const std::string& key,
                                  const std::string& value) {
  Model model(name);
  model.config[key] = ParseJson(value).value();
  return Load(model.Save());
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
      {"model_type", R"("muse_spark")", "normalises the output of each expert"},
      {"has_post_expert_norm", "true", "has_post_expert_norm is true"},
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
  };
  for (const auto& [key, value, message] : cases) {
    EXPECT_REFUSED(LoadWith("deepseek_v3", key, value), message);
  }
}

// `key` has that value in the text model's config.
absl::StatusOr<MoELayer> LoadWithInText(Model model, const std::string& key,
                                        const Json::Value& value) {
  Json::Value* scope = &model.config;
  for (const char* inner : {"thinker_config", "text_config"}) {
    if (scope->isMember(inner)) scope = &(*scope)[inner];
  }
  for (const std::string& spelling : pretrained::SpellingsOf(key))
    scope->removeMember(spelling);
  (*scope)[key] = value;
  return Load(model.Save());
}

TEST(Configs, EveryFamilyHonoursOrRefusesNormalisingAndScaling) {
  for (const std::string& name : pretrained::FamilyNames()) {
    // In these two the key has no meaning: nothing is left to normalise.
    if (!fs::exists(CasePath(name)) || name == "phimoe" ||
        name == "cohere2_moe")
      continue;
    const Model model(name);
    const bool usual = Load(model.original)->router().gating().normalize;
    const auto flipped = LoadWithInText(model, "norm_topk_prob", !usual);
    if (flipped.ok()) {
      EXPECT_NE(flipped->router().gating().normalize, usual) << name;
    } else {
      EXPECT_REFUSED(flipped, "norm_topk_prob is ") << name;
    }
    const auto scaled = LoadWithInText(model, "routed_scaling_factor", 9);
    if (scaled.ok()) {
      EXPECT_EQ(scaled->router().gating().scale, 9) << name;
    } else {
      EXPECT_REFUSED(scaled, "routed_scaling_factor is 9") << name;
    }
  }
}

TEST(Configs, DeepSeekNormalisesAsItIsTold) {
  const auto normalizes = [](const char* name, const char* value) {
    return LoadWith(name, "norm_topk_prob", value)->router().gating().normalize;
  };
  EXPECT_TRUE(normalizes("deepseek_v2", "true"));
  EXPECT_FALSE(normalizes("deepseek_v4", "false"));
}

TEST(Configs, GptOssHasTwoKeysForK) {
  Model model("gpt_oss");
  model.config["experts_per_token"] = 4;  // As it was published.
  model.config["num_experts_per_tok"] = 2;
  EXPECT_EQ(Load(model.Save())->top_k(), 2);
  model.config["experts_per_token"] = 3;
  EXPECT_REFUSED(Load(model.Save()), "experts_per_token is 3, but must agree");
  model.config.removeMember("num_experts_per_tok");
  EXPECT_EQ(Load(model.Save())->top_k(), 3);
}

TEST(Configs, SwitchHasItsCapacityInEachSequence) {
  const Json::Value router =
      Load(CasePath("switch_transformers"))->config().router.options;
  EXPECT_EQ(router["capacity"], 64);
  EXPECT_EQ(router["capacity_scope"], "sequence");
  EXPECT_REFUSED(LoadWith("switch_transformers", "expert_capacity", "0"),
                 "expert_capacity is 0");
}

TEST(Configs, ThatPredateTransformersOwnClasses) {
  Model longcat("longcat_flash");
  longcat.config.removeMember("model_type");
  longcat.ExpectUnchanged(longcat.Save());
  Model minimax("minimax");
  minimax.config["model_type"] = "minimax_text_01";
  minimax.ExpectUnchanged(minimax.Save());
  minimax.tensors["model.layers.1.shared_mlp.up_proj.weight"] =
      minimax.tensors.begin()->second;
  EXPECT_REFUSED(Load(minimax.Save()), "has no use for it");
  Model ling("deepseek_v3");
  ling.config["model_type"] = "bailing_moe";
  ling.config["score_function"] = "sigmoid";
  ling.tensors = ling.Renamed("e_score_correction_bias", "expert_bias");
  ling.ExpectUnchanged(ling.Save());
  Model modelopt("mistral4-fp8_whole");
  modelopt.config["quantization_config"] =
      ParseJson(R"({"quant_method": "modelopt", "quant_algo": "FP8"})").value();
  modelopt.ExpectUnchanged(modelopt.Save());
}

}  // namespace
}  // namespace moe

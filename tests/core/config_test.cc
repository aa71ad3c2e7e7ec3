// Configs, plugin options and registries, and their error messages.

#include "moe/config/config.h"

#include <filesystem>
#include <fstream>
#include <string>
#include <string_view>
#include <utility>

#include "absl/strings/str_replace.h"
#include "moe/config/json.h"
#include "moe/layer/layer.h"
#include "moe/plugin/registry.h"
#include "moe/plugin/router.h"
#include "tests/kit/matchers.h"
#include "tests/kit/trial.h"

namespace moe {
namespace {

constexpr std::string_view kMinimal =
    R"({"d_model": 8, "router": {"top_k": 2}, "experts": {"count": 6, "hidden": 4}})";

absl::StatusOr<LayerSummary> DescribeWith(std::string_view changes) {
  MOE_ASSIGN_OR_RETURN(const LayerConfig config,
                       kit::ConfigWith(kMinimal, changes));
  return MoELayer::Describe(config);
}

TEST(Config, NeedsOnlyFourNumbers) {
  const LayerConfig config = LayerConfig::FromText(kMinimal).value();
  EXPECT_EQ(config.router.type, "softmax_top_k");
  EXPECT_EQ(config.experts.type, "swiglu");
  EXPECT_EQ(config.experts.weights.name(), "f32");
  EXPECT_EQ(config.backend.type, "highway");
  EXPECT_EQ(config.shared_experts.count, 0);
}

TEST(Config, ReadsAFileAsAnEditorSavesIt) {
  const auto path = std::filesystem::path(::testing::TempDir()) / "layer.json";
  std::ofstream(path) << "\xEF\xBB\xBF// A layer.\r\n{\"d_model\": 8.0,\r\n"
                         "\"router\": {\"top_k\": 2,}, /* small */\r\n"
                         "\"experts\": {\"count\": 6, \"hidden\": 4},}\r\n";
  EXPECT_EQ(LayerConfig::FromFile(path).value().ToJson(),
            LayerConfig::FromText(kMinimal).value().ToJson());
  std::ofstream(path) << R"({"d_model": 8, "d_model": 9})";
  EXPECT_REFUSED(LayerConfig::FromFile(path), "layer.json");
  EXPECT_REFUSED(LayerConfig::FromFile(path), "d_model");
  EXPECT_REFUSED(LayerConfig::FromFile("absent.json"), "absent.json");
}

TEST(Config, SurvivesATripThroughText) {
  const std::string text = R"({
    "d_model": 8, "seed": 5,
    "router": {"type": "node_limited", "top_k": 2, "node_groups": 2},
    "experts": {"type": "mlp", "count": 6, "hidden": 4, "weights": "fp8",
                "scale_group": 32, "identity_count": 2, "weigh_input": true,
                "latent": 3, "output_bias": true, "bias": true},
    "shared_experts": {"type": "swiglu", "count": 2, "hidden": 3,
                       "weights": "bf16", "gated": true, "up_limit": 7},
    "backend": {"type": "eigen", "threads": 3}})";
  EXPECT_EQ(ToJsonText(LayerConfig::FromText(text).value().ToJson()),
            ToJsonText(ParseJson(text).value()));
}

TEST(Config, RefusesWhatIsNotAnObject) {
  for (const std::string& text :
       {std::string(), std::string("[1]"), std::string("{"),
        std::string(100'000, '[')}) {
    EXPECT_FALSE(LayerConfig::FromText(text).ok());
  }
}

TEST(Config, NamesTheKeysBesideAMissingOne) {
  EXPECT_REFUSED(DescribeWith(R"({"experts": {"count": null, "cuont": 6}})"),
                 R"((is count mistyped? The section also has ["cuont"]))");
  EXPECT_THAT(kit::ErrorOf(DescribeWith(
                  R"({"experts": {"count": "x is not set", "bias": true}})")),
              ::testing::Not(::testing::HasSubstr("mistyped")));
}

TEST(Json, TakesACommentWhereverItTakesASpace) {
  const std::string text =
      R"( { "a/*" : [ -1 , "\\" , "\"//" , ] , "b" : { } , "c" : [ ] , } )";
  const Json::Value expected = ParseJson(text).value();
  EXPECT_EQ(ToJsonText(expected), R"({"a/*":[-1,"\\","\"//"],"b":{},"c":[]})");
  for (const char* comment :
       {"/**/", "/* \" - * / */", "//\n", "// caf\xE9\r"}) {
    const absl::StatusOr<Json::Value> value =
        ParseJson(absl::StrReplaceAll(text, {{" ", comment}}));
    ASSERT_OK(value) << comment;
    EXPECT_EQ(*value, expected) << comment;
  }
}

TEST(Json, SaysWhereTheTextIsWrong) {
  using namespace std::string_view_literals;
  const std::pair<std::string_view, const char*> cases[] = {
      {"{\"a\": -}", "Line 1, Column 7 '-' is not a number"},
      {"[1,\n -", "Line 2, Column 2 '-' is not a number"},
      {"[- 1]", "'-' is not a number"},
      {"[+]", "'+' is not a number"},
      {"[-.]", "'-.' is not a number"},
      {"[1e-]", "not a number"},
      {"{}\0{"sv, "Line 1, Column 3 A NUL byte"},
      {"\xFF\xFE{\0}\0"sv, "UTF-16"},
      {"{} /* open", "Column 4 A comment needs"},
      {"{} /*/", "Column 4 A comment needs"},
      {"/*\n*/ {\"a\": 1 /**/ 2 \"b\": 3}", "Line 2, Column 17 Missing ','"},
      {"```json\n{}\n```", "Column 1 Unexpected text: ```json"},
      {"{\xC2\xA0}", R"(Column 2 Unexpected text: \xc2\xa0)"},
      {"\xEF\xBB\xBF // Later.\r\n", "It is empty"},
      {"{} x", "Column 4 Extra"},
  };
  for (const auto& [text, message] : cases) {
    EXPECT_REFUSED(ParseJson(text), message) << text;
  }
}

TEST(Json, HasLimits) {
  const auto nested = [](size_t depth) {
    return ParseJson(std::string(depth, '[') + std::string(depth, ']'));
  };
  EXPECT_OK(nested(64));
  EXPECT_REFUSED(nested(65), "nested over 64 deep");
  EXPECT_REFUSED(ParseJson("[" + std::string(2'000'000, ',')),
                 "over 2000000 JSON values");
  std::string config(kMinimal);
  config.resize(1 << 20, ' ');
  EXPECT_OK(LayerConfig::FromText(config));
  EXPECT_REFUSED(LayerConfig::FromText(config + " "), "over 1 MiB");
  EXPECT_REFUSED(LayerConfig::FromFile("/dev/zero"), "/dev/zero: too large");
}

TEST(Config, ErrorsNameTheKeyAndTheValueOrTheNearestName) {
  const std::pair<const char*, const char*> cases[] = {
      {R"({"d_modle": 8})", R"(did you mean "d_model")"},
      {R"({"router": {"normalise": true}})", R"(did you mean "normalize")"},
      {R"({"router": {"topk": 2}})", R"(did you mean "top_k")"},
      {R"({"router": {"node_groups": 2}})", R"(unknown key "node_groups")"},
      {R"({"experts": {"activaton": "relu"}})", R"(mean "activation")"},
      {R"({"shared_experts": {"cont": 1}})", R"(did you mean "count")"},
      {R"({"router": {"type": "node_limited", "node_groups": 2000}})",
       "of at most 1024"},
      {R"({"shared_experts": {"count": 0, "hiden": 1}})", R"(mean "hidden")"},
      {R"({"shared_experts": {"count": 0, "type": "x"}})", "swiglu"},
      {R"({"backend": {"thread": 1}})", R"(did you mean "threads")"},
      {R"({"router": {"type": "softmax_topk"}})", R"(mean "softmax_top_k")"},
      {R"({"router": {"type": "x"}})", "node_limited"},
      {R"({"experts": {"type": "x"}})", "swiglu"},
      {R"({"experts": {"type": "SWIGLU"}})", R"(mean "swiglu")"},
      {R"({"backend": {"type": "x"}})", "highway"},
      {R"({"experts": {"weights": "bf61"}})", "int8"},
      {R"({"router": {"top_k": 7}})", "router.top_k is 7"},
      {R"({"router": {"top_k": 0}})", "router.top_k is 0"},
      {R"({"router": {"top_k": 1.5}})", "router.top_k is 1.5"},
      {R"({"router": {"top_k": null}})", "router.top_k is not set"},
      {R"({"experts": {"count": 0}})", "experts.count is 0"},
      {R"({"experts": {"hidden": "4"}})", R"(experts.hidden is "4")"},
      {R"({"d_model": 4294967304})", "d_model is 4294967304"},
      {R"({"backend": {"threads": -1}})", "backend.threads is -1"},
      {R"({"router": 3})", "router is 3"},
      {R"({"router": {"scale": NaN}})", "router.scale"},
      {R"({"router": {"normalize": 1}})", "router.normalize is 1"},
      {R"({"router": {"capacity_factor": -1}})",
       "router.capacity_factor is -1"},
      {R"({"router": {"capacity_factor": 1, "capacity": 4}})",
       "router.capacity"},
      {R"({"router": {"type": "node_limited", "node_groups": 4,
                      "max_nodes_per_token": 1}})",
       "router.node_groups is 4"},
      {R"({"router": {"type": "node_limited", "node_groups": 3,
                      "max_nodes_per_token": 1, "top_k": 3}})",
       "top_k"},
  };
  for (const auto& [changes, message] : cases) {
    EXPECT_REFUSED(DescribeWith(changes), message) << changes;
  }
}

TEST(Config, AStructIsCheckedLikeText) {
  LayerConfig config = LayerConfig::FromText(kMinimal).value();
  config.router.top_k = 7;
  EXPECT_REFUSED(MoELayer::Create(config), "router.top_k is 7");
  EXPECT_REFUSED(MoELayer::Create(LayerConfig()), "d_model is 0");
}

TEST(Config, DecidesTheNumberOfParameters) {
  const LayerSummary summary =
      DescribeWith(R"({"router": {"type": "sigmoid_aux_free"},
                       "shared_experts": {"count": 1}})")
          .value();
  constexpr int kExpert = 3 * 8 * 4;
  constexpr int kRouter = 6 * 8;
  EXPECT_EQ(summary.total_parameters, kRouter + (6 + 1) * kExpert);
  EXPECT_EQ(summary.active_parameters, kRouter + (2 + 1) * kExpert);
}

TEST(Registry, SortsNamesAndRefusesADuplicate) {
  Registry<Router> registry;
  EXPECT_OK(registry.Add("zeta", {}));
  EXPECT_OK(registry.Add("alpha", {}));
  EXPECT_REFUSED(registry.Find("beta"), "alpha, zeta");
  EXPECT_REFUSED(registry.Add("zeta", {}), R"("zeta" is registered twice)");
  EXPECT_REFUSED(registry.Find("zeta"), "registered twice");
  EXPECT_OK(registry.Find("alpha"));
}

}  // namespace
}  // namespace moe

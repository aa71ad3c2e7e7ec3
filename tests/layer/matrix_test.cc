// Every registered plugin, format and SIMD target against the double-precision
// model, forward and backward, and then odd shapes and every option.
// MOE_TEST_BACKEND names one backend to test in place of the host's.

#include <algorithm>
#include <cstdint>

#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "absl/strings/str_cat.h"
#include "moe/base/random.h"
#include "moe/config/json.h"
#include "moe/plugin/backend.h"
#include "moe/plugin/expert.h"
#include "moe/plugin/router.h"
#include "tests/kit/backends.h"
#include "tests/kit/conformance.h"
#include "tests/kit/matchers.h"
#include "tests/kit/targets.h"
#include "tests/kit/trial.h"
#include "tests/layer/reference.h"

namespace moe::kit {
namespace {

using ::testing::IsSupersetOf;
using ::testing::ValuesIn;

template <typename Interface>
std::vector<std::string> Names() {
  return Registry<Interface>::Global().Names();
}

void OnEachVariant(absl::FunctionRef<void(std::string_view)> body) {
  if (NamedBackend() != nullptr) return body(NamedBackend());
  OnEachTarget(body);
}

LayerConfig Small(std::string_view changes = "{}") {
  LayerConfig config = ConfigWith(kSmallLayer, changes).value();
  if (NamedBackend() != nullptr) config.backend.type = NamedBackend();
  return config;
}

// Rounding that tips a value over a ReLU's kink changes its gradient by far
// more than the rounding, so tests of narrow formats use a smooth function.
void SetFormat(LayerConfig& config, const std::string& format) {
  config.experts.weights = Format::FromName(format).value();
  config.experts.options["activation"] = "silu";
}

absl::Status Check(const LayerConfig& config, const Sample& sample,
                   int threads = 1) {
  MOE_ASSIGN_OR_RETURN(const MoELayer layer, RandomLayer(config));
  return Within(absl::StrCat(sample.tokens(), " tokens of ",
                             sample.type == DType::kF32 ? "f32" : "bf16",
                             " through ", ToJsonText(config.ToJson())),
                MatchesReference(layer, sample, threads));
}

void ExpectMatchOnEachBackend(LayerConfig config, const Sample& sample,
                              int threads = 1) {
  for (const std::string& backend : BackendsUnderTest()) {
    config.backend.type = backend;
    EXPECT_OK(Check(config, sample, threads));
  }
}

// Without this, a plugin that the linker dropped would just shrink the matrix.
TEST(Registries, HoldTheBuiltInPlugins) {
  EXPECT_THAT(Names<Router>(),
              IsSupersetOf({"expert_choice", "hash", "node_limited",
                            "noisy_top_k", "relu", "sigmoid_aux_free",
                            "sinkhorn", "softmax_top_k", "sparse_mixer"}));
  EXPECT_THAT(Names<Expert>(), IsSupersetOf({"mlp", "swiglu"}));
  EXPECT_THAT(Names<Backend>(), IsSupersetOf({"eigen", "highway"}));
  EXPECT_THAT(Format::Names(),
              IsSupersetOf({"f32", "bf16", "f16", "fp8", "int2", "int4",
                            "int4_grouped", "int8", "mxfp4"}));
}

using Strategy = std::tuple<std::string, std::string, std::string>;

class Matrix : public ::testing::TestWithParam<Strategy> {
 protected:
  static LayerConfig Config() {
    LayerConfig config = Small(R"({"shared_experts": {"count": 1}})");
    std::tie(config.router.type, config.experts.type, config.backend.type) =
        GetParam();
    return config;
  }
};

TEST_P(Matrix, MatchesTheModelInEveryFormatOnEveryTarget) {
  LayerConfig config = Config();
  Sample inference = Sample::Random(7, config.d_model);
  inference.RoundToBFloat16();
  Sample training = Sample::Random(11, config.d_model, 1);
  training.mode = Mode::kTraining;
  OnEachVariant([&](std::string_view target) {
    for (const std::string& format : DistinctFormats()) {
      SetFormat(config, format);
      EXPECT_OK(Check(config, inference)) << target;
      EXPECT_OK(Check(config, training)) << target;
    }
  });
}

TEST_P(Matrix, Conforms) {
  for (const ConformanceCheck& check : ConformanceChecks()) {
    EXPECT_OK(check.run(Config())) << check.name;
  }
}

INSTANTIATE_TEST_SUITE_P(, Matrix,
                         ::testing::Combine(ValuesIn(Names<Router>()),
                                            ValuesIn(Names<Expert>()),
                                            ValuesIn(BackendsUnderTest())),
                         [](const ::testing::TestParamInfo<Strategy>& info) {
                           return absl::StrCat(std::get<0>(info.param), "_",
                                               std::get<1>(info.param), "_",
                                               std::get<2>(info.param));
                         });

constexpr const char* kOptions[] = {
    R"({"router": {"normalize": false, "scale": 2.5}})",
    R"({"router": {"norm_order": 2}})",
    R"({"router": {"norm_epsilon": 0.25}})",
    R"({"router": {"norm_floor": 0.6}})",
    R"({"router": {"logit_cap": 1.5, "linear_bias": true}})",
    R"({"router": {"expert_scale": true, "input_norm": true,
                   "input_norm_epsilon": 0.1}})",
    R"({"router": {"type": "sigmoid_aux_free", "normalize": false}})",
    R"({"router": {"type": "sigmoid_aux_free", "score": "sqrt_softplus",
                   "norm_order": 3, "norm_epsilon": 0.1, "scale": 1.5}})",
    R"({"router": {"type": "sigmoid_aux_free", "score": "sqrt_softplus",
                   "normalize": false, "selection_bias": false}})",
    R"({"router": {"type": "node_limited", "node_groups": 3,
                   "max_nodes_per_token": 2}})",
    R"({"router": {"type": "node_limited", "node_groups": 2, "score": "softmax",
                   "max_nodes_per_token": 1, "group_score": "max"}})",
    R"({"router": {"type": "node_limited", "node_groups": 2, "group_top_n": 3,
                   "max_nodes_per_token": 1, "group_score": "top_n"}})",
    R"({"router": {"type": "hash", "vocab_size": 32, "score": "sqrt_softplus"}})",
    R"({"router": {"type": "expert_choice", "inference": "expert_choice",
                   "normalize": true}})",
    R"({"experts": {"activation": "gelu_tanh", "bias": true}})",
    R"({"experts": {"activation": "relu"}})",
    R"({"experts": {"silu_slope": 1.702, "gate_limit": 0.7, "up_limit": 0.7,
                    "up_offset": 1, "bias": true}})",
    R"({"experts": {"activated_limit": 0.4}})",
    R"({"experts": {"type": "mlp", "bias": true}})",
    R"({"experts": {"type": "mlp", "activation": "relu2"}})",
    R"({"experts": {"lora_rank": 3, "bias": true}, "shared_experts": {"count": 1}})",
    R"({"experts": {"down_lora_rank": 70, "weigh_input": true}})",
    R"({"experts": {"type": "mlp", "up_lora_rank": 1}})",
    R"({"experts": {"identity_count": 3}})",
    R"({"experts": {"weigh_input": true, "bias": true}})",
    R"({"experts": {"latent": 13}, "shared_experts": {"count": 1}})",
    R"({"experts": {"output_bias": true}})",
    R"({"experts": {"identity_count": 2, "weigh_input": true, "latent": 13,
                    "output_bias": true}})",
    R"({"shared_experts": {"count": 3, "hidden": 5, "gated": true}})",
    R"({"experts": {"up_limit": 0.5}, "shared_experts": {"bias": true}})",
    R"({"experts": {"up_limit": 0.5}, "shared_experts": {"type": "mlp"}})",
};

TEST(Options, EachMatchesTheModel) {
  for (const char* changes : kOptions) {
    const LayerConfig config = Small(changes);
    ExpectMatchOnEachBackend(config, Sample::Random(23, config.d_model));
  }
}

TEST(Adapters, MatchTheModelOverEveryFormatOnEveryTarget) {
  LayerConfig config = Small(R"({"experts": {"lora_rank": 16}})");
  OnEachVariant([&](std::string_view target) {
    SCOPED_TRACE(target);
    for (const std::string& format : Format::Names()) {
      SetFormat(config, format);
      config.experts.options["lora_format"] = format == "bf16" ? "bf16" : "f32";
      ExpectMatchOnEachBackend(config, Sample::Random(40, config.d_model), 2);
    }
  });
}

TEST(Options, EachConforms) {
  std::vector<const char*> all(std::begin(kOptions), std::end(kOptions));
  all.push_back(R"({"router": {"capacity_factor": 0.8}})");
  all.push_back(R"({"router": {"type": "relu", "scale": 2,
                    "capacity_factor": 1, "drop_policy": "latest"}})");
  all.push_back(R"({"router": {"type": "noisy_top_k", "logit_cap": 2,
                    "input_norm": true, "expert_scale": true}})");
  for (const char* changes : all) {
    for (const ConformanceCheck& check : ConformanceChecks()) {
      EXPECT_OK(check.run(Small(changes))) << check.name << " " << changes;
    }
  }
}

TEST(Shapes, RandomOnesMatchTheModel) {
  const std::vector<std::string> routers = Names<Router>();
  const std::vector<std::string> experts = Names<Expert>();
  const std::vector<std::string> formats = DistinctFormats();
  uint64_t draws = 0;
  const auto below = [&](size_t limit) -> int64_t {
    return RandomKey(1).Bits(draws++) % limit;
  };
  OnEachVariant([&](std::string_view target) {
    SCOPED_TRACE(target);
    for (int round = 0; round < 24; ++round) {
      LayerConfig config = Small();
      SetFormat(config, formats[round % formats.size()]);
      // Rounding errors average out only over more than a few elements.
      const int least = config.experts.weights == Format() ? 1 : 12;
      config.d_model = least + below(round % 3 == 0 ? 20 : 200);
      config.experts.hidden = least + below(round % 3 == 1 ? 20 : 140);
      config.experts.count = 1 + below(12);
      config.experts.type = experts[below(experts.size())];
      config.experts.options["bias"] = below(2) == 1;
      config.router.top_k = 1 + below(std::min<int>(config.experts.count, 4));
      config.router.type = routers[below(routers.size())];
      config.shared_experts.count = below(3);
      config.seed = below(1000);
      Sample sample = Sample::Random(1 + below(20), config.d_model, draws);
      sample.mode = below(2) == 1 ? Mode::kTraining : Mode::kInference;
      ExpectMatchOnEachBackend(config, sample, 1 + below(3));
    }
  });
}

TEST(Shapes, ThoseThatCrossTheKernelsBlocksMatchTheModel) {
  struct Shape {
    int64_t d_model, hidden, experts, top_k, tokens;
  };
  for (const Shape& shape : {Shape{1100, 70, 3, 2, 9},
                             {45, 1060, 3, 2, 9},
                             {530, 523, 2, 1, 5},
                             {70, 33, 2, 2, 333},
                             {20, 17, 1, 1, 1100},
                             {577, 19, 1, 1, 310}}) {
    LayerConfig config = Small();
    config.d_model = shape.d_model;
    config.experts.hidden = shape.hidden;
    config.experts.count = shape.experts;
    config.router.top_k = shape.top_k;
    config.router.options["normalize"] = false;
    for (const std::string& format : DistinctFormats()) {
      SetFormat(config, format);
      EXPECT_OK(Check(config, Sample::Random(shape.tokens, shape.d_model), 2));
    }
  }
}

TEST(Shapes, AnyNumberOfExpertsMatchesTheModel) {
  LayerConfig config = Small(R"({"d_model": 5, "experts": {"hidden": 3}})");
  for (const int64_t experts : {1, 3, 60, 160, 384, 1025}) {
    for (const int64_t top_k : {int64_t{1}, int64_t{6}, experts}) {
      if (top_k > experts) continue;
      config.experts.count = experts;
      config.router.top_k = top_k;
      for (const int64_t tokens : {1, top_k > 6 ? 3 : 70}) {
        for (const char* router : {"softmax_top_k", "sigmoid_aux_free"}) {
          config.router.type = router;
          ExpectMatchOnEachBackend(config, Sample::Random(tokens, 5), 2);
        }
      }
    }
  }
}

TEST(Shapes, EveryScaleGroupMatchesTheModel) {
  LayerConfig config = Small(R"({"d_model": 150})");
  OnEachVariant([&](std::string_view target) {
    for (const char* format : {"fp8", "int4_grouped", "affine3"}) {
      for (const int scale_group : {8, 24, 32, 64}) {
        SetFormat(config, format);
        config.experts.weights.scale_group = scale_group;
        EXPECT_OK(Check(config, Sample::Random(9, 150))) << target;
      }
    }
  });
}

}  // namespace
}  // namespace moe::kit

// What the CUDA backend promises beyond the strategy matrix: tensors, streams
// and graphs of the caller's, the gate's exact choices, and memory.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <list>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "absl/strings/str_cat.h"
#include "moe/training/adamw.h"
#include "tests/cuda/device_values.h"
#include "tests/kit/matchers.h"
#include "tests/kit/trial.h"
#include "tests/layer/reference.h"

namespace moe::kit {
namespace {

using ::testing::Each;
using ::testing::HasSubstr;
using Floats = DeviceValues<float>;

constexpr int64_t kWidth = 24;
constexpr std::string_view kLayer = R"({"d_model": 24, "router": {"top_k": 2},
    "experts": {"count": 8, "hidden": 16}, "backend": {"type": "cuda"}})";

constexpr const char* kResidentRouters[] = {
    R"({"router": {"type": "softmax_top_k"}})",
    R"({"router": {"type": "sigmoid_aux_free"}, "shared_experts": {"count": 1, "gated": true}})",
    R"({"router": {"type": "node_limited", "node_groups": 4, "max_nodes_per_token": 2},
        "experts": {"weights": "bf16", "bias": true}})",
    R"({"router": {"logit_cap": 2, "input_norm": true, "expert_scale": true},
        "experts": {"identity_count": 2, "weigh_input": true, "latent": 13,
                    "output_bias": true, "weights": "int4"}})",
    R"({"experts": {"lora_rank": 8, "lora_format": "bf16", "weights": "int8"}})",
};

MoELayer NewLayer(std::string_view changes = "{}",
                  const char* backend = "cuda") {
  LayerConfig config = ConfigWith(kLayer, changes).value();
  config.backend.type = backend;
  return RandomLayer(config).value();
}

// Both passes on tensors in the GPU's memory and on a stream of its own.
struct Engine {
  Engine(const MoELayer& layer, const Sample& sample)
      : layer(layer),
        x(sample.x),
        grad_y(sample.grad_y),
        y(sample.x.size()),
        grad_x(sample.x.size()),
        gradients(layer.parameters()) {
    context.set_stream(stream.handle());
    for (int64_t i = 0; i < layer.parameters().size(); ++i) {
      if (layer.parameters()[i].spec().frozen)  // As RunBothPasses does.
        gradients.Track(layer.parameters()[i]);
    }
  }

  // As a graph needs. The gradients are then read from there.
  void LendGradientMemory() {
    for (int64_t i = 0; i < layer.parameters().size(); ++i) {
      const ParameterSpec& spec = layer.parameters()[i].spec();
      if (!spec.trainable) continue;
      gradients.Track(
          layer.parameters()[i],
          lent.try_emplace(spec.name, spec.size()).first->second.span().data());
    }
  }

  absl::Status Forward() {
    return layer.Forward(context, {.x = x.Rows(kWidth)}, y.Rows(kWidth),
                         &cache);
  }
  void BothPasses() {
    EXPECT_OK(Forward());
    EXPECT_OK(layer.Backward(context, cache, grad_y.Rows(kWidth),
                             grad_x.Rows(kWidth), gradients));
  }
  Outcome Result() {
    Outcome outcome{kWidth, y.Get(), OwnedRouting(cache.routing()),
                    OwnedRouting(cache.choices()), grad_x.Get()};
    for (const auto& [name, values] : lent)
      outcome.gradients[name] = values.Get();
    for (int64_t i = 0; lent.empty() && i < layer.parameters().size(); ++i) {
      const Parameter& parameter = layer.parameters()[i];
      const std::span<const float> values = gradients.Of(parameter);
      if (!values.empty())
        outcome.gradients[parameter.spec().name].assign(values.begin(),
                                                        values.end());
    }
    return outcome;
  }

  const MoELayer& layer;
  OwnStream stream;
  Floats x;
  Floats grad_y;
  Floats y;
  Floats grad_x;
  Context context{1};
  Cache cache;
  std::map<std::string, Floats> lent;
  Gradients gradients;
};

TEST(DeviceTensors, GiveTheBitsOfHostTensors) {
  for (const char* changes : kResidentRouters) {
    const MoELayer layer = NewLayer(changes);
    for (const int64_t tokens : {3, 300}) {
      const Sample sample = Sample::Random(tokens, kWidth);
      Engine engine(layer, sample);
      engine.BothPasses();
      EXPECT_OK(Compare(engine.Result(), RunBothPasses(layer, sample).value()))
          << changes;
      EXPECT_OK(MatchesReference(layer, sample)) << changes;
    }
  }
}

TEST(DeviceTensors, MayBeUnalignedStridedAndWrittenInPlace) {
  const MoELayer layer = NewLayer();
  const Sample sample = Sample::Random(100, kWidth);
  constexpr int64_t kStride = kWidth + 3;
  std::vector<float> wide(100 * kStride, 7);
  std::vector<float> expected = wide;
  const std::vector<float> y = RunBothPasses(layer, sample)->y;
  for (int64_t t = 0; t < 100; ++t) {
    std::copy_n(&sample.x[t * kWidth], kWidth, &wide[t * kStride + 1]);
    std::copy_n(&y[t * kWidth], kWidth, &expected[t * kStride + 1]);
  }
  const Floats values(wide);
  const Tensor rows(values.span().data() + 1, DType::kF32, 100, kWidth,
                    kStride);
  Context context(1);
  EXPECT_OK(layer.Forward(context, {.x = rows}, rows));
  EXPECT_EQ(values.Get(), expected);
}

TEST(DeviceTensors, AMaskMustBeInMainMemory) {
  const MoELayer layer = NewLayer();
  const Floats x(kWidth);
  const DeviceValues<uint8_t> mask(1);
  Context context(1);
  EXPECT_THAT(layer
                  .Forward(context, {.x = x.Rows(kWidth), .mask = mask.span()},
                           x.Rows(kWidth))
                  .message(),
              HasSubstr("the mask must be in main memory"));
}

TEST(Graphs, ReplayBothPassesOnNewInputWithNoWarmUp) {
  for (const char* changes : kResidentRouters) {
    const MoELayer layer = NewLayer(changes);
    for (const int64_t tokens : {3, 100}) {
      Engine engine(layer, Sample::Random(tokens, kWidth, 1));
      engine.LendGradientMemory();
      const Graph graph(engine.stream, [&] { engine.BothPasses(); });
      for (const uint64_t seed : {2, 3}) {
        const Sample sample = Sample::Random(tokens, kWidth, seed);
        engine.x.Set(sample.x);
        engine.grad_y.Set(sample.grad_y);
        graph.Replay();
        EXPECT_OK(
            Compare(engine.Result(), RunBothPasses(layer, sample).value()))
            << changes;
      }
    }
  }
}

TEST(Graphs, RefuseWhatAReplayWouldGetWrong) {
  MoELayer layer = NewLayer();
  AdamW optimizer = AdamW::Create(layer.parameters()).value();
  Engine engine(layer, Sample::Random(3, kWidth));
  const Graph graph(engine.stream, [&] {
    EXPECT_OK(engine.Forward());
    EXPECT_THAT(
        layer
            .Backward(engine.context, engine.cache, engine.grad_y.Rows(kWidth),
                      {}, optimizer.gradients())
            .message(),
        HasSubstr("device memory for router.weight"));
    EXPECT_THAT(optimizer.Step(engine.context, {}).message(),
                HasSubstr("cannot be captured"));
  });
}

TEST(Graphs, OutliveLargerBatchesAndSeeANewBias) {
  MoELayer layer = NewLayer(
      R"({"router": {"type": "sigmoid_aux_free", "bias_update_rate": 5}})");
  const Sample sample = Sample::Random(4, kWidth);
  Engine engine(layer, sample);
  const Graph graph(engine.stream, [&] { EXPECT_OK(engine.Forward()); });
  const Floats larger(200 * kWidth);
  for (int round = 0; round < 2; ++round) {
    EXPECT_OK(layer.Forward(engine.context, {.x = larger.Rows(kWidth)},
                            larger.Rows(kWidth), &engine.cache));
  }
  const std::vector<float> before = RunBothPasses(layer, sample)->y;
  EXPECT_OK(
      layer.UpdateRouter(std::vector<int64_t>{0, 0, 9, 9, 9, 9, 9, 9}, 27));
  graph.Replay();
  EXPECT_NE(engine.y.Get(), before);
  EXPECT_EQ(engine.y.Get(), RunBothPasses(layer, sample)->y);
}

TEST(Graphs, HaveAsManyNodesForAnyNumberOfExperts) {
  const auto nodes = [](int experts, int64_t tokens) {
    const MoELayer layer =
        NewLayer(absl::StrCat(R"({"experts": {"count": )", experts, "}}"));
    Engine engine(layer, Sample::Random(tokens, kWidth));
    engine.LendGradientMemory();
    return Graph(engine.stream, [&] { engine.BothPasses(); }).nodes();
  };
  EXPECT_EQ(nodes(8, 4), nodes(256, 4));
  EXPECT_EQ(nodes(8, 4096), nodes(256, 4096));
}

TEST(Graphs, RefuseARouterThatDecidesOnTheHost) {
  const MoELayer layer = NewLayer(R"({"router": {"type": "relu"}})");
  const Sample sample = Sample::Random(5, kWidth);
  Engine engine(layer, sample);
  const Graph graph(engine.stream, [&] {
    EXPECT_THAT(engine.Forward().message(), HasSubstr("cannot be captured"));
  });
  engine.BothPasses();
  EXPECT_OK(Compare(engine.Result(), RunBothPasses(layer, sample).value()));
}

TEST(SlotRouting, SkipsUnusedSlotsAndHasTheirGradients) {
  const MoELayer layer = NewLayer();
  constexpr int64_t kTokens = 400;  // The sort has several chunks.
  constexpr int64_t kSlots = 3;
  const Sample sample = Sample::Random(kTokens, kWidth);
  const std::vector<float> weights = NormalValues(kTokens * kSlots, 5);
  std::vector<int32_t> ids;
  for (int32_t t = 0; t < kTokens; ++t)
    ids.insert(ids.end(), {t % 3, t % 4 == 0 ? -1 : 7, 4 + t % 2});
  const OwnedRouting routing =
      OwnedRouting::FromTopK(kSlots, ids, weights).value();
  ids[1] = 8;  // Past the end is unused too.

  const MoELayer host = NewLayer("{}", "eigen");
  Context context(1);
  Cache cache;
  Gradients none;
  std::vector<float> y(sample.x.size());
  std::vector<float> grad_used(routing.weights.size());
  EXPECT_OK(host.RunExperts(context, sample.View().x, routing,
                            {y.data(), kTokens, kWidth}, &cache));
  EXPECT_OK(host.BackwardExperts(context, cache,
                                 {sample.grad_y.data(), kTokens, kWidth}, {},
                                 grad_used, none));
  std::vector<float> expected = grad_used;
  for (int64_t t = 0; t < kTokens; t += 4)
    expected.insert(expected.begin() + t * kSlots + 1, 0);

  Engine engine(layer, sample);
  engine.LendGradientMemory();
  const DeviceValues<int32_t> device_ids(ids);
  const Floats device_weights(weights);
  const Floats grad_weights(weights);
  Graph(engine.stream, [&] {
    EXPECT_OK(
        layer.RunExperts(engine.context, engine.x.Rows(kWidth),
                         {kSlots, device_ids.span(), device_weights.span()},
                         engine.y.Rows(kWidth), &engine.cache));
    EXPECT_OK(layer.BackwardExperts(engine.context, engine.cache,
                                    engine.grad_y.Rows(kWidth), {},
                                    grad_weights.span(), engine.gradients));
  }).Replay();
  Outcome got = engine.Result();
  EXPECT_OK(Compare("y", got.y, y, 1e-5));
  EXPECT_OK(
      Compare("the weights' gradient", grad_weights.Get(), expected, 1e-5));
  EXPECT_EQ(got.routing.experts, routing.experts);
  // No token goes to expert 3.
  EXPECT_THAT(std::span(got.gradients["experts.down"])
                  .subspan(3 * kWidth * 16, kWidth * 16),
              Each(0));

  std::vector<float> on_host(grad_used.size());
  EXPECT_OK(layer.RunExperts(context, sample.View().x, routing,
                             {y.data(), kTokens, kWidth}, &cache));
  EXPECT_OK(layer.BackwardExperts(context, cache,
                                  {sample.grad_y.data(), kTokens, kWidth}, {},
                                  on_host, none));
  EXPECT_OK(Compare("the same from main memory", on_host, grad_used, 1e-5));
}

// With a router that is the identity, the input is the logits.
TEST(Gate, BreaksTiesAndRanksSpecialValuesAsTheHostDoes) {
  constexpr int64_t kExperts = 96;
  std::vector<float> identity(kExperts * kExperts);
  for (int64_t e = 0; e < kExperts; ++e) identity[e * kExperts + e] = 1;
  Sample sample = Sample::Random(40, kExperts);
  for (float& logit : sample.x) logit = std::round(logit);
  std::ranges::fill(sample.Row(0), 0);
  std::ranges::fill(sample.Row(1), NAN);
  for (float& logit : sample.Row(2)) logit -= 200;
  sample.Row(3)[70] = std::nextafter(sample.Row(3)[5] = 9, 10.0F);
  for (
      const char* router :
      {R"("type": "softmax_top_k")",
       R"("type": "sigmoid_aux_free", "selection_bias": false)",
       R"("type": "node_limited", "node_groups": 48, "max_nodes_per_token": 5, "selection_bias": false)"}) {
    const auto route = [&](const char* backend) {
      MoELayer layer = NewLayer(
          absl::StrCat(
              R"({"d_model": 96, "experts": {"count": 96, "hidden": 1}, "router": {"top_k": 7, )",
              router, "}}"),
          backend);
      EXPECT_OK(SetParameter(layer, "router.weight", identity));
      Context context(1);
      Cache cache;
      EXPECT_OK(layer.Route(context, sample.View(), cache));
      EXPECT_EQ(cache.logits().Row(39)[95], sample.x.back());
      return OwnedRouting(cache.routing());
    };
    const OwnedRouting got = route("cuda");
    const OwnedRouting expected = route("eigen");
    EXPECT_EQ(got.experts, expected.experts) << router;
    EXPECT_OK(Compare(router, std::span(got.weights).subspan(14),
                      std::span(expected.weights).subspan(14), 1e-6));
  }
}

TEST(Gate, TakesMoreExpertsThanTheGpuSortsThroughTheHost) {
  EXPECT_OK(MatchesReference(
      NewLayer(R"({"d_model": 4, "experts": {"count": 2100, "hidden": 1},
                   "router": {"expert_scale": true}})"),
      Sample::Random(3, 4)));
}

TEST(Gate, ProjectsLongRowsWithEitherShapeOfTile) {
  const MoELayer layer =
      NewLayer(R"({"d_model": 520, "experts": {"count": 19, "hidden": 2}})");
  for (const int64_t tokens : {1, 11, 130})
    EXPECT_OK(MatchesReference(layer, Sample::Random(tokens, 520))) << tokens;
}

TEST(Backward, AddsToGradientsThatTheHostHasChanged) {
  for (const char* changes :
       {"{}", R"({"experts": {"weights": "bf16"}})",  // The GEMM itself adds.
        R"({"experts": {"hidden": 5, "weights": "bf16", "bias": true}})"}) {
    const MoELayer layer = NewLayer(changes);
    Engine engine(layer, Sample::Random(600, kWidth));
    engine.BothPasses();
    Outcome expected = engine.Result();
    for (auto& [name, gradient] : expected.gradients) {
      for (float& value :
           engine.gradients.Of(*layer.parameters().Find(name).value()))
        value *= 2;
      for (float& value : gradient) value *= 3;
    }
    engine.BothPasses();
    EXPECT_OK(Compare(engine.Result(), expected, 1e-5)) << changes;
  }
}

TEST(Backward, RoundsTheExpertsGradientsAsItStoresThem) {
  // The GEMM stores the first. The others go by way of f32.
  for (const char* changes :
       {R"({"experts": {"weights": "bf16"}})", "{}",
        R"({"experts": {"hidden": 5, "weights": "bf16"}})"}) {
    const MoELayer layer = NewLayer(changes);
    const Sample sample = Sample::Random(3, kWidth);  // Some experts are idle.
    std::vector<float> expected =
        RunBothPasses(layer, sample)->gradients["experts.down"];
    const DeviceValues<BFloat16> rounded(
        std::vector(expected.size(), hwy::BF16FromF32(NAN)));
    Engine engine(layer, sample);
    EXPECT_REFUSED(
        engine.gradients.TrackRounded(
            **layer.parameters().Find("router.weight"), rounded.span().data()),
        "router.weight must be f32");
    ASSERT_OK(engine.gradients.TrackRounded(
        **layer.parameters().Find("experts.down"), rounded.span().data()));
    for (const double tolerance : {0.0, 0x1p-7}) {  // The second pass adds.
      engine.BothPasses();
      std::vector<float> got;
      for (const BFloat16 value : rounded.Get())
        got.push_back(hwy::F32FromBF16(value));
      for (float& value : expected)
        value = tolerance > 0 ? 2 * value
                              : hwy::F32FromBF16(hwy::BF16FromF32(value));
      EXPECT_OK(Compare(changes, got, expected, tolerance));
    }
  }
}

TEST(Memory, RunningOutIsAStatusThatLeavesTheLayerUsable) {
  const MoELayer layer = NewLayer(R"({"experts": {"hidden": 4096}})");
  const Sample sample = Sample::Random(2, kWidth);
  Engine engine(layer, sample);
  engine.BothPasses();
  const Outcome before = engine.Result();
  const Graph earlier(engine.stream, [&] { EXPECT_OK(engine.Forward()); });
  const Floats large(8192 * kWidth);
  size_t left = 0;
  size_t total = 0;
  void* ballast = nullptr;
  EXPECT_CUDA(cudaMemGetInfo(&left, &total));
  EXPECT_CUDA(cudaMalloc(&ballast, left - (200 << 20)));
  const absl::Status status =
      layer.Forward(engine.context, {.x = large.Rows(kWidth)},
                    large.Rows(kWidth), &engine.cache);
  EXPECT_TRUE(absl::IsResourceExhausted(status)) << status;
  EXPECT_THAT(status.message(), HasSubstr("out of GPU memory"));
  EXPECT_THAT(
      MoELayer::Create(
          ConfigWith(kLayer, R"({"experts": {"hidden": 262144}})").value())
          .status()
          .message(),
      HasSubstr("out of GPU memory"));
  engine.gradients.Zero();
  engine.BothPasses();
  EXPECT_OK(Compare(engine.Result(), before));
  EXPECT_CUDA(cudaMemGetInfo(&left, &total));
  EXPECT_GT(left, 150 << 20) << "the failed pass has kept its memory";
  EXPECT_CUDA(cudaFree(ballast));
}

TEST(Threads, ShareALayerOnStreamsOfTheirOwn) {
  const MoELayer layer = NewLayer(kResidentRouters[2]);
  const Sample sample = Sample::Random(20, kWidth);
  std::list<Engine> engines;
  for (int i = 0; i < 4; ++i) engines.emplace_back(layer, sample);
  {
    std::vector<std::jthread> threads;
    for (Engine& engine : engines)
      threads.emplace_back([&] { engine.BothPasses(); });
  }
  const Outcome expected = RunBothPasses(layer, sample).value();
  for (Engine& engine : engines) EXPECT_OK(Compare(engine.Result(), expected));
}

}  // namespace
}  // namespace moe::kit

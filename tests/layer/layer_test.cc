// The layer's promises: repeatability, memory, partial passes and misuse.

#include "moe/layer/layer.h"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <cstdint>
#include <functional>
#include <numeric>
#include <span>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "moe/plugin/router.h"
#include "tests/kit/backends.h"
#include "tests/kit/conformance.h"
#include "tests/kit/matchers.h"
#include "tests/kit/targets.h"
#include "tests/kit/trial.h"
#include "tests/layer/allocation_count.h"

namespace moe::kit {
namespace {

using Floats = std::vector<float>;
using ::testing::Each;

constexpr int64_t kWidth = 37;

LayerConfig Small(std::string_view changes = "{}") {
  return ConfigWith(kSmallLayer, changes).value();
}

Tensor Rows(Floats& values) {
  return {values.data(), std::ssize(values) / kWidth, kWidth};
}

class EachBackend : public ::testing::TestWithParam<std::string> {
 protected:
  static MoELayer Layer(LayerConfig config) {
    config.backend.type = GetParam();
    return RandomLayer(config).value();
  }
  static MoELayer Layer(std::string_view changes = "{}") {
    return Layer(Small(changes));
  }

  absl::Status Forward(const MoELayer& layer) {
    return layer.Forward(context_, sample_.View(), Rows(y_), &cache_);
  }
  absl::Status Backward(const MoELayer& layer, Gradients& gradients) {
    return layer.Backward(context_, cache_, Rows(sample_.grad_y), Rows(grad_x_),
                          gradients);
  }
  // The gradient of the gate weights.
  Floats RunExpertsBothWays(const MoELayer& layer, const Routing& routing,
                            Gradients& gradients) {
    Floats grad_weights(routing.assignments(), NAN);
    EXPECT_OK(layer.RunExperts(context_, Rows(sample_.x), routing, Rows(y_),
                               &cache_));
    EXPECT_OK(layer.BackwardExperts(context_, cache_, Rows(sample_.grad_y),
                                    Rows(grad_x_), grad_weights, gradients));
    return grad_weights;
  }
  static Floats GradientOf(const MoELayer& layer, Gradients& gradients,
                           std::string_view name) {
    const auto values = gradients.Of(*layer.parameters().Find(name).value());
    return {values.begin(), values.end()};
  }

  Context context_ = PoisonedContext(2);
  Sample sample_ = Sample::Random(6, kWidth);
  Floats y_ = Floats(sample_.x.size(), NAN);
  Floats grad_x_ = y_;
  Cache cache_;
};

INSTANTIATE_TEST_SUITE_P(, EachBackend,
                         ::testing::ValuesIn(kit::BackendsUnderTest()),
                         [](const auto& info) { return info.param; });

TEST_P(EachBackend, GivesTheSameBitsOnEveryRunAndAnyNumberOfThreads) {
  for (const char* format : {"f32", "bf16", "int8"}) {
    LayerConfig config = Small(R"({"d_model": 140, "router": {"top_k": 8},
        "experts": {"count": 12, "hidden": 70, "bias": true},
        "shared_experts": {"gated": true}})");
    config.experts.weights = Format::FromName(format).value();
    const MoELayer layer = Layer(config);
    for (const int64_t tokens : {1, 90}) {
      const Sample sample = Sample::Random(tokens, config.d_model);
      const Outcome first = RunBothPasses(layer, sample).value();
      for (int run = 0; run < 21; ++run) {
        const int threads = std::array{1, 2, 7}[run % 3];
        ASSERT_OK(Compare(RunBothPasses(layer, sample, threads).value(), first))
            << format << " on " << threads << " threads";
      }
    }
  }
}

TEST(Highway, GivesATokenTheSameBitsInAnyBatch) {
  LayerConfig config = Small(R"({"shared_experts": {"gated": true}})");
  const Sample crowd = Sample::Random(1001, kWidth);
  OnEachTarget([&](std::string_view target) {
    for (const std::string& format : Format::Names()) {
      config.experts.weights = Format::FromName(format).value();
      const MoELayer layer = RandomLayer(config).value();
      Context context(2);
      Floats alone;
      for (const int64_t others : {0, 2, 33, 65, 1000}) {
        Floats x(crowd.x.end() - (others + 1) * kWidth, crowd.x.end());
        Floats y(x.size());
        ASSERT_OK(layer.Forward(context, {.x = Rows(x)}, Rows(y)));
        if (others == 0) alone = y;
        EXPECT_EQ(Floats(y.end() - kWidth, y.end()), alone)
            << format << " on " << target << " among " << others;
      }
    }
  });
}

TEST(Highway, AllocatesNothingInAWarmedUpForward) {
  for (const std::string& router : Registry<Router>::Global().Names()) {
    for (const std::string& format : Format::Names()) {
      LayerConfig config = Small(R"({"shared_experts": {"gated": true}})");
      config.router.type = router;
      if (format == "f32") config.router.options["capacity_factor"] = 1.5;
      config.experts.weights = Format::FromName(format).value();
      const MoELayer layer = MoELayer::Create(config).value();
      Sample sample = Sample::Random(200, kWidth);
      sample.mask.assign(200, 1);
      sample.mask[3] = 0;
      Floats y(sample.x.size());
      Context context(2);
      Cache cache;
      const auto allocations = [&](Mode mode, Cache* kept) {
        sample.mode = mode;
        const int64_t before = AllocationCount();
        const absl::Status status =
            layer.Forward(context, sample.View(), Rows(y), kept);
        return status.ok() ? AllocationCount() - before : -1;
      };
      EXPECT_GT(allocations(Mode::kInference, nullptr), 0);
      EXPECT_EQ(allocations(Mode::kInference, nullptr), 0) << router << format;
      // A cache gathers its memory into one block when it is first reused.
      allocations(Mode::kTraining, &cache);
      allocations(Mode::kTraining, &cache);
      EXPECT_EQ(allocations(Mode::kTraining, &cache), 0) << router << format;
    }
  }
}

TEST_P(EachBackend, ServesManyThreadsAtOnce) {
  const MoELayer layer = Layer(R"({"shared_experts": {"count": 1}})");
  std::atomic<int> agreements = 0;
  std::vector<std::jthread> callers;
  for (int seed = 0; seed < 6; ++seed) {
    const Sample sample = Sample::Random(10 + 20 * seed, kWidth, seed);
    callers.emplace_back(
        [&, sample, expected = RunBothPasses(layer, sample).value()] {
          for (int run = 0; run < 10; ++run) {
            agreements +=
                Compare(RunBothPasses(layer, sample, 2).value(), expected).ok();
          }
        });
  }
  callers.clear();
  EXPECT_EQ(agreements, 60);
}

TEST_P(EachBackend, AddressesRowsBeyondTwoToTheThirtyTwoElements) {
  const MoELayer layer = Layer(R"({"shared_experts": {"gated": true}})");
  const Outcome compact = RunBothPasses(layer, sample_).value();
  constexpr int64_t kStride = (int64_t{1} << 30) + 1;
  const int64_t bytes = sample_.tokens() * kStride * sizeof(float);
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) GTEST_SKIP() << "the system does not overcommit";
  const auto spread = [&](int slot, const Floats& values) {
    const Tensor rows(static_cast<float*>(memory) + slot * kWidth, DType::kF32,
                      sample_.tokens(), kWidth, kStride);
    for (int64_t row = 0; row < rows.rows; ++row) {
      std::copy_n(&values[row * kWidth], kWidth, rows.Row(row));
    }
    return rows;
  };
  const Tensor y = spread(0, y_);
  const Tensor grad_x = spread(1, grad_x_);
  Gradients gradients(layer.parameters());
  ASSERT_OK(layer.Forward(context_, {.x = spread(2, sample_.x)}, y, &cache_));
  ASSERT_OK(layer.Backward(context_, cache_, spread(3, sample_.grad_y), grad_x,
                           gradients));
  for (int64_t row = 0; row < y.rows; ++row) {
    std::copy_n(y.Row(row), kWidth, &y_[row * kWidth]);
    std::copy_n(grad_x.Row(row), kWidth, &grad_x_[row * kWidth]);
  }
  munmap(memory, bytes);
  EXPECT_EQ(y_, compact.y);
  EXPECT_EQ(grad_x_, compact.grad_x);
  EXPECT_EQ(GradientOf(layer, gradients, "experts.down"),
            compact.gradients.at("experts.down"));
}

// Needs 3.5 GB, so it runs only with --gtest_also_run_disabled_tests.
TEST_P(EachBackend, DISABLED_AddressesWeightsBeyondTwoToTheThirtyTwo) {
  constexpr int32_t kLast = 2049;
  LayerConfig config = Small(R"({"d_model": 1024, "router": {"top_k": 1},
      "experts": {"count": 1, "hidden": 1024, "weights": "int4"}})");
  const MoELayer one = Layer(config);
  config = one.config();
  config.experts.count = kLast + 1;
  const auto copy_to_last = [&](Context& context, Parameter& to) {
    const Parameter& from = **one.parameters().Find(to.spec().name);
    return to.WriteEncoded(context, [&](RowRange rows, uint32_t* words, int) {
      std::fill_n(words, rows.count * to.spec().row_words(), 0);
      if (rows.group == kLast) {
        from.ReadEncoded({0, rows.first, rows.count}, words);
      }
      return absl::OkStatus();
    });
  };
  const Floats x = NormalValues(1024, 1);
  const auto output = [&](const MoELayer& layer, int32_t expert) {
    Floats y(1024);
    EXPECT_OK(layer.RunExperts(
        context_, {x.data(), 1, 1024},
        OwnedRouting::FromTopK(1, {&expert, 1}, Floats{1}).value(),
        {y.data(), 1, 1024}));
    return y;
  };
  EXPECT_EQ(output(MoELayer::Create(config, copy_to_last).value(), kLast),
            output(one, 0));
}

TEST_P(EachBackend, GivesAnEmptyExpertZerosOrLeavesItsGradientAlone) {
  const MoELayer layer = Layer(R"({"experts": {"count": 4, "bias": true}})");
  const OwnedRouting routing =
      OwnedRouting::FromTopK(1, std::vector{0, 0, 2, 0, 0, 0}, Floats(6, 1))
          .value();
  for (const char* name : {"experts.gate_up", "experts.gate_up_bias",
                           "experts.down", "experts.down_bias"}) {
    const Parameter& parameter = *layer.parameters().Find(name).value();
    Floats memory(parameter.spec().size(), NAN);
    const auto expert = [&](int index) {
      const auto first = memory.begin() + index * std::ssize(memory) / 4;
      return Floats(first, first + std::ssize(memory) / 4);
    };
    Gradients gradients;
    gradients.Track(parameter, memory.data());
    RunExpertsBothWays(layer, routing, gradients);
    EXPECT_THAT(expert(1), Each(0.0F)) << name;
    EXPECT_THAT(expert(3), Each(0.0F)) << name;
    EXPECT_NE(expert(2), expert(3)) << name;
    std::ranges::fill(memory, 5.0F);
    RunExpertsBothWays(layer, routing, gradients);
    EXPECT_THAT(expert(1), Each(5.0F)) << name;
  }
}

TEST_P(EachBackend, SkipsUnusedSlotsWhateverTheyAndTheWorkspaceHold) {
  const MoELayer layer = Layer();
  Gradients gradients(layer.parameters());
  const OwnedRouting plain =
      OwnedRouting::FromTopK(1, std::vector{4, 0, 2, 0, 1, 0}, Floats(6, 0.5))
          .value();
  const Floats grad_weights = RunExpertsBothWays(layer, plain, gradients);
  const Floats y = y_;
  const Floats grad_down = GradientOf(layer, gradients, "experts.down");

  Floats nan(4 * y_.size(), NAN);
  Floats unused = nan;
  for (int round = 0; round < 2; ++round) {
    ASSERT_OK(layer.Forward(context_, {.x = Rows(nan)}, Rows(unused), &cache_));
  }
  const OwnedRouting gappy =
      OwnedRouting::FromTopK(
          2, std::vector{4, -1, -1, 0, 2, -1, -1, 0, 1, -1, -1, 0},
          Floats{0.5, NAN, NAN, 0.5, 0.5, 0, 0, 0.5, 0.5, 9, 9, 0.5})
          .value();
  gradients.Zero();
  EXPECT_EQ(RunExpertsBothWays(layer, gappy, gradients), grad_weights);
  EXPECT_EQ(y_, y);
  EXPECT_EQ(GradientOf(layer, gradients, "experts.down"), grad_down);
}

TEST_P(EachBackend, RoutesAndRunsExpertsSeparatelyAsItDoesTogether) {
  const MoELayer layer = Layer();
  const Outcome whole = RunBothPasses(layer, sample_).value();
  Cache routed(Cache::Keep::kRouting);
  ASSERT_OK(layer.Route(context_, sample_.View(), routed));
  OwnedRouting routing(routed.routing());
  Gradients gradients(layer.parameters());
  const Floats grad_weights = RunExpertsBothWays(layer, routing, gradients);
  EXPECT_EQ(y_, whole.y);
  EXPECT_EQ(GradientOf(layer, gradients, "experts.gate_up"),
            whole.gradients.at("experts.gate_up"));
  EXPECT_THAT(GradientOf(layer, gradients, "router.weight"), Each(0.0F));

  // The output is linear in a weight, even in one that is zero.
  for (size_t i = 0; i < grad_weights.size(); ++i) {
    std::ranges::fill(routing.weights, 0.0F);
    routing.weights[i] = 1;
    EXPECT_EQ(RunExpertsBothWays(layer, routing, gradients), grad_weights);
    EXPECT_NEAR(
        std::inner_product(y_.begin(), y_.end(), sample_.grad_y.begin(), 0.0),
        grad_weights[i], 1e-4);
  }
}

TEST_P(EachBackend, AccumulatesTrackedGradientsAndLeavesFrozenOnesOut) {
  const MoELayer layer = Layer(R"({"experts": {"bias": true},
      "router": {"type": "noisy_top_k", "linear_bias": true, "input_norm": true,
                 "expert_scale": true}, "shared_experts": {"gated": true}})");
  sample_.mode = Mode::kTraining;
  const Outcome all = RunBothPasses(layer, sample_).value();
  ASSERT_OK(Forward(layer));
  Gradients none;
  ASSERT_OK(Backward(layer, none));
  EXPECT_EQ(grad_x_, all.grad_x);
  EXPECT_TRUE(GradientOf(layer, none, "experts.down").empty());
  for (auto [name, expected] : all.gradients) {
    Gradients one;
    one.Track(*layer.parameters().Find(name).value());
    ASSERT_OK(layer.Backward(context_, cache_, Rows(sample_.grad_y), {}, one));
    EXPECT_EQ(GradientOf(layer, one, name), expected) << name;
    ASSERT_OK(Backward(layer, one));
    for (float& value : expected) value *= 2;
    EXPECT_OK(Compare(name, GradientOf(layer, one, name), expected, 1e-6));
  }
}

TEST_P(EachBackend, PassesAnAuxiliaryGradientOfTheLogitsOn) {
  const MoELayer layer = Layer();
  ASSERT_OK(Forward(layer));
  Floats grad_logits(6 * 6);
  grad_logits[2 * 6 + 4] = 1;  // Token 2, expert 4.
  Floats zeros(y_.size());
  Gradients gradients(layer.parameters());
  ASSERT_OK(layer.Backward(context_, cache_, Rows(zeros), Rows(grad_x_),
                           gradients, {grad_logits.data(), 6, 6}));
  Floats expected(6 * kWidth);
  std::ranges::copy(sample_.Row(2), &expected[4 * kWidth]);
  EXPECT_EQ(GradientOf(layer, gradients, "router.weight"), expected);
}

TEST_P(EachBackend, WorksInPlace) {
  const MoELayer layer = Layer(R"({"shared_experts": {"count": 1}})");
  const Outcome expected = RunBothPasses(layer, sample_).value();
  y_ = sample_.x;
  ASSERT_OK(layer.Forward(context_, {.x = Rows(y_)}, Rows(y_)));
  EXPECT_EQ(y_, expected.y);
  ASSERT_OK(Forward(layer));
  grad_x_ = sample_.grad_y;
  Gradients none;
  ASSERT_OK(
      layer.Backward(context_, cache_, Rows(grad_x_), Rows(grad_x_), none));
  EXPECT_EQ(grad_x_, expected.grad_x);
}

TEST_P(EachBackend, RunsTheBatchOfTheCacheThatItFills) {
  const MoELayer layer = Layer();
  ASSERT_OK(Forward(layer));
  const Floats expected = y_;
  const Batch copy = cache_.real_batch();
  for (const Batch* batch : {&copy, &cache_.real_batch()}) {
    ASSERT_OK(layer.Forward(context_, *batch, Rows(y_), &cache_));
    EXPECT_EQ(y_, expected);
  }
}

TEST_P(EachBackend, RefusesACacheThatIsNotOfItsOwnCurrentForward) {
  MoELayer layer = Layer();
  Gradients gradients;
  EXPECT_REFUSED(Backward(layer, gradients), "cache");
  ASSERT_OK(layer.Route(context_, sample_.View(), cache_));
  EXPECT_REFUSED(Backward(layer, gradients), "cache");
  ASSERT_OK(Forward(layer));
  EXPECT_REFUSED(Backward(Layer(), gradients), "another layer");
  EXPECT_OK(Backward(layer, gradients));
  ASSERT_OK(SetParameter(layer, "router.weight", Floats(6 * kWidth)));
  EXPECT_REFUSED(Backward(layer, gradients), "weights have changed");
  cache_ = Cache(Cache::Keep::kRouting);
  ASSERT_OK(Forward(layer));
  EXPECT_REFUSED(Backward(layer, gradients), "cache");
}

TEST_P(EachBackend, RefusesMisshapenArguments) {
  const MoELayer layer = Layer();
  const auto forward = [&](const Batch& batch) {
    return layer.Forward(context_, batch, Rows(y_), &cache_);
  };
  const ConstTensor x = Rows(sample_.x);
  const std::vector<uint8_t> mask(5);
  const std::vector<int32_t> ids(7);
  const std::vector<int64_t> offsets = {0, 4, 2, 6};
  EXPECT_REFUSED(forward({.x = {sample_.x.data(), 6, 36}}), "36");
  EXPECT_REFUSED(forward({.x = {sample_.x.data(), 5, kWidth}}), "output");
  EXPECT_REFUSED(forward({.x = x, .mask = mask}), "mask");
  EXPECT_REFUSED(forward({.x = x, .token_ids = ids}), "ids");
  EXPECT_REFUSED(forward({.x = x, .sequence_offsets = offsets}), "offsets");
  EXPECT_REFUSED(forward({.x = x, .top_k = 7}), "top_k");

  const auto run_experts = [&](const std::vector<int32_t>& experts) {
    return layer.RunExperts(
        context_, {sample_.x.data(), 1, kWidth},
        OwnedRouting::FromTopK(2, experts, Floats(2)).value(),
        {y_.data(), 1, kWidth});
  };
  EXPECT_REFUSED(run_experts({1, 6}), "expert 6");
  EXPECT_OK(run_experts({1, -2}));
  EXPECT_REFUSED(run_experts({1, 1}), "twice");
}

TEST_P(EachBackend, TakesAnotherKAtRunTime) {
  for (const char* router : {"softmax_top_k", "node_limited", "hash",
                             "noisy_top_k", "sparse_mixer", "expert_choice"}) {
    LayerConfig config = Small(R"({"experts": {"count": 12}})");
    config.router = {.type = router, .top_k = 4};
    sample_.mode = Mode::kTraining;
    sample_.top_k = 0;
    const Outcome expected = RunBothPasses(Layer(config), sample_).value();
    config.router.top_k = 8;
    sample_.top_k = 4;
    EXPECT_OK(Compare(RunBothPasses(Layer(config), sample_).value(), expected))
        << router;
  }
}

TEST_P(EachBackend, AddsASharedExpertLikeASeparateDenseNetwork) {
  const MoELayer both = Layer(R"({"shared_experts": {"count": 2}})");
  MoELayer dense = Layer(
      R"({"router": {"top_k": 1}, "experts": {"count": 1, "hidden": 42}})");
  for (const std::string name : {"experts.gate_up", "experts.down"}) {
    ASSERT_OK(SetParameter(
        dense, name, (*both.parameters().Find("shared_" + name))->ToFloats()));
  }
  Outcome sum = RunBothPasses(Layer(), sample_).value();
  std::ranges::transform(sum.y, RunBothPasses(dense, sample_).value().y,
                         sum.y.begin(), std::plus());
  EXPECT_OK(
      Compare(RunBothPasses(both, sample_).value(), sum, 1e-6, Upto::kOutput));
  EXPECT_EQ(both.shared_experts(), 2);
}

TEST(Routing, AnswersQuestionsAboutTokensAndExperts) {
  const OwnedRouting owned =
      OwnedRouting::FromTopK(2, std::vector{2, 0, -1, -1, 2, -1},
                             Floats{0.25, 0.75, 0, 0, 1, 0})
          .value();
  const Routing routing = owned;
  EXPECT_EQ(routing.TokensOf(2), (std::vector<int64_t>{0, 2}));
  EXPECT_EQ(routing.Load(3), (std::vector<int64_t>{1, 0, 2}));
  EXPECT_EQ(routing.WeightOf(0, 2), 0.25);
  EXPECT_EQ(routing.WeightOf(1, 2), 0);
  const TopKTable table(routing, 1);
  EXPECT_EQ(table.ids, (std::vector{0, 2, -1, -1, 2, -1}));
  EXPECT_EQ(table.weights, (Floats{0.75, 0.25, 0, 0, 1, 0}));
}

}  // namespace
}  // namespace moe::kit

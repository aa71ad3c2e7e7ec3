// The top-K routers, and what works around any router, on chosen logits.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "moe/plugin/router.h"
#include "moe/routing/gate_math.h"
#include "tests/kit/backends.h"
#include "tests/kit/conformance.h"
#include "tests/kit/targets.h"
#include "tests/routers/probe.h"

namespace moe::kit {
namespace {

using Counts = std::vector<int64_t>;
using ::testing::Each;

constexpr std::string_view kOneOfTwoNodes =
    R"("type": "node_limited", "top_k": 2, "node_groups": 2,
       "max_nodes_per_token": 1)";

Floats LogitsOfSigmoids(Floats scores) {
  for (float& score : scores) score = std::log(score / (1 - score));
  return scores;
}

TEST(SoftmaxTopK, NormalisesAndScalesAsItsOptionsSay) {
  const Floats logits = {0, std::log(3.0F), std::log(2.0F), std::log(4.0F)};
  const std::pair<const char*, Floats> cases[] = {
      {"", {4.0 / 7, 3.0 / 7}},
      {R"("normalize": false)", {0.4, 0.3}},
      {R"("scale": 7)", {4, 3}},
      {R"("norm_order": 2)", {0.8, 0.6}},
      {R"("norm_epsilon": 0.1)", {0.5, 0.375}},
      {R"("norm_floor": 2)", {0.2, 0.15}},
  };
  for (const auto& [options, weights] : cases) {
    const OwnedRouting routing =
        Probe(4, absl::StrCat(R"("top_k": 2,)", options)).Route(logits);
    EXPECT_EQ(routing.experts, (Ids{3, 1})) << options;
    EXPECT_THAT(routing.weights, Near(weights)) << options;
  }
}

TEST(SigmoidAuxFree, NormalisesByAnyOrderWhateverTheSizeOfTheScores) {
  const std::pair<const char*, float> cases[] = {{"sigmoid", -25},
                                                 {"sqrt_softplus", 1e12}};
  for (const auto& [score, logit] : cases) {
    Probe probe(2, absl::StrCat(R"("type": "sigmoid_aux_free", "top_k": 2,
                                   "norm_order": 8, "score": ")",
                                score, "\""));
    EXPECT_THAT(probe.Route({logit, logit}).weights,
                Near(Floats(2, std::pow(2.0F, -1.0F / 8))))
        << score;
  }
}

TEST(NodeLimited, HasNoLimitWithoutSeveralGroupsAndAPositiveLimit) {
  const std::pair<int, int> cases[] = {
      {-1, 1}, {0, 1}, {1, 1}, {2, 0}, {2, -1}};
  for (const auto& [groups, kept] : cases) {
    Probe probe(4, absl::StrCat(R"("type": "node_limited", "top_k": 2, )",
                                R"("node_groups": )", groups,
                                R"(, "max_nodes_per_token": )", kept));
    EXPECT_EQ(probe.Route({3, 0, 2, 1}).experts, (Ids{0, 2})) << groups;
  }
}

TEST(SoftmaxTopK, KeepsTheGradientOfAShareNearOne) {
  const Floats logits = {20, 0};
  const Ids experts = {0, 1};
  Floats shares(2);
  Floats scratch(2);
  const bool divided = ComputeShares({}, logits, experts, shares, scratch);
  Floats grad_shares = {3, 1};
  Floats grad_logits(2);
  SharesBackward({}, logits, experts, shares, divided, grad_shares, grad_logits,
                 scratch);
  EXPECT_NEAR(grad_logits[0] / std::exp(-20.0), 2, 1e-4);
  EXPECT_EQ(grad_logits[1], -grad_logits[0]);
}

TEST(SoftmaxTopK, GivesEqualWeightsIfEveryLogitIsMinusInfinity) {
  Probe probe(4, R"("top_k": 2, "linear_bias": true)");
  probe.Set("router.linear_bias", Floats(4, -INFINITY));
  const OwnedRouting routing = probe.Route({1, 2, 3, 4});
  EXPECT_EQ(routing.experts, (Ids{0, 1}));
  EXPECT_EQ(routing.weights, (Floats{0.5, 0.5}));
}

TEST(SelectionBias, ChangesTheChoiceButNotTheWeights) {
  Probe probe(4, R"("type": "sigmoid_aux_free", "top_k": 2)");
  probe.Set("router.selection_bias", {0, 0, 0, 1});
  const OwnedRouting routing =
      probe.Route(LogitsOfSigmoids({0.8, 0.6, 0.4, 0.2}));
  EXPECT_EQ(routing.experts, (Ids{3, 0}));
  EXPECT_THAT(routing.weights, Near({0.2, 0.8}));
  EXPECT_FALSE(
      Gradients(probe.layer.parameters())
          .Tracks(*probe.layer.parameters().Find("router.selection_bias")));
}

TEST(SelectionBias, StaysInF32BesideBf16WeightsAndInput) {
  MoELayer layer = MoELayer::FromJson(R"({"d_model": 2,
      "router": {"type": "sigmoid_aux_free", "top_k": 1},
      "experts": {"count": 2, "hidden": 2, "weights": "bf16"}})")
                       .value();
  Sample sample = Sample::Random(1, 2);
  sample.x = {0, 0};
  sample.RoundToBFloat16();
  ASSERT_OK(SetParameter(layer, "router.selection_bias", {7.00, 7.01}));
  EXPECT_EQ(RunBothPasses(layer, sample).value().routing.experts, Ids{1});

  ASSERT_OK(SetParameter(layer, "router.selection_bias", {1, 1}));
  for (int step = 0; step < 100; ++step) {
    ASSERT_OK(layer.UpdateRouter(Counts{0, 2}, 2));
  }
  EXPECT_THAT((*layer.parameters().Find("router.selection_bias"))->ToFloats(),
              Near({1.1, 0.9}));
}

TEST(Logits, AreNotRoundedToTheTypeOfTheInput) {
  for (const std::string& backend : kit::BackendsUnderTest()) {
    LayerConfig config = LayerConfig::FromText(R"({"d_model": 2,
        "router": {"top_k": 1},
        "experts": {"count": 2, "hidden": 2, "weights": "bf16"}})")
                             .value();
    config.backend.type = backend;
    MoELayer layer = MoELayer::Create(config).value();
    ASSERT_OK(SetParameter(layer, "router.weight", {1, 0, 1, 0x1p-9}));
    Sample sample = Sample::Random(1, 2);
    sample.x = {1, 1};
    sample.RoundToBFloat16();
    EXPECT_EQ(RunBothPasses(layer, sample).value().routing.experts, Ids{1});
  }
}

TEST(NodeLimited, NeverLetsAnExcludedExpertOutrankANegativeScore) {
  Probe probe(4, kOneOfTwoNodes);
  probe.Set("router.selection_bias", {-1, -1, -2, -2});
  EXPECT_EQ(probe.Route(Floats(4)).experts, (Ids{0, 1}));
}

TEST(NodeLimited, RanksGroupsByTheNamedRule) {
  const auto choice = [](std::string_view rule, const Floats& scores) {
    return Probe(std::ssize(scores), absl::StrCat(kOneOfTwoNodes, ",", rule))
        .Route(LogitsOfSigmoids(scores))
        .experts;
  };
  EXPECT_EQ(choice("", {0.9, 0.1, 0.6, 0.6}), (Ids{2, 3}));
  EXPECT_EQ(choice(R"("group_score": "max")", {0.9, 0.1, 0.6, 0.6}),
            (Ids{0, 1}));
  const Floats scores = {0.9, 0.8, 0.01, 0.7, 0.6, 0.5};
  EXPECT_EQ(choice(R"("group_score": "top2")", scores), (Ids{0, 1}));
  EXPECT_EQ(choice(R"("group_score": "top_n", "group_top_n": 3)", scores),
            (Ids{3, 4}));
}

TEST(NodeLimited, RefusesARunTimeKThatTheKeptGroupsCannotFill) {
  Probe probe(4, kOneOfTwoNodes);
  probe.batch.top_k = 3;
  EXPECT_REFUSED(probe.TryRoute(Floats(4)), "top_k");
}

TEST(Ties, GoToTheLowestIndexOnEveryTargetAndInAnyBatch) {
  OnEachTarget([](std::string_view target) {
    for (const std::string_view router :
         {std::string_view(R"("top_k": 2)"), kOneOfTwoNodes,
          std::string_view(R"("top_k": 2, "type": "sigmoid_aux_free")")}) {
      for (const int64_t tokens : {1, 3, 100}) {
        Probe probe(8, router);
        probe.Route(Floats(8 * tokens));
        EXPECT_EQ(probe.cache.routing().Load(8),
                  (Counts{tokens, tokens, 0, 0, 0, 0, 0, 0}))
            << router << " on " << target;
        EXPECT_EQ(probe.cache.routing().ExpertsOf(tokens - 1).front(), 0);
      }
    }
  });
}

TEST(Nan, StillGetsKDistinctExpertsAndShowsInTheWeights) {
  for (const std::string_view router :
       {std::string_view(R"("top_k": 2)"), kOneOfTwoNodes,
        std::string_view(R"("top_k": 2, "type": "sparse_mixer")")}) {
    for (const Floats& logits :
         {Floats(4, NAN), Floats{1, 2, NAN, 3}, Floats{1, INFINITY, 2, 3},
          Floats(4, -INFINITY)}) {
      Probe probe(4, absl::StrCat(router, R"(, "linear_bias": true)"));
      probe.Set("router.linear_bias", logits);
      for (const Mode mode : {Mode::kInference, Mode::kTraining}) {
        probe.batch.mode = mode;
        const OwnedRouting routing = probe.Route(Floats(4));
        const std::set distinct(routing.experts.begin(), routing.experts.end());
        ASSERT_EQ(distinct.size(), 2) << router;
        EXPECT_GE(*distinct.begin(), 0);
        EXPECT_LT(*distinct.rbegin(), 4);
        if (std::isnan(logits[2])) {
          EXPECT_TRUE(std::isnan(routing.weights[0])) << router;
        }
      }
    }
  }
}

TEST(TinyScores, AreNormalisedUnlessTheConfigAsksForAnEpsilon) {
  constexpr std::string_view kRouter =
      R"("type": "sigmoid_aux_free", "top_k": 2)";
  Probe exact(2, kRouter);
  EXPECT_THAT(exact.Route({-60, -61}).weights, Near({0.731, 0.269}, 1e-3));
  EXPECT_THAT(exact.Route({-200, -201}).weights, Near({0.731, 0.269}, 1e-3));
  EXPECT_THAT(Probe(2, absl::StrCat(kRouter, R"(, "norm_epsilon": 1e-20)"))
                  .Route({-60, -61})
                  .weights,
              Near({8.76e-7, 3.22e-7}, 1e-9));
}

TEST(Capacity, DropsByItsPolicyAndKeepsTheChoices) {
  const Floats logits = {3, 0, 1, 0, 2, 0, 5, 0, 4, 0};
  const std::pair<const char*, Counts> cases[] = {
      {R"("capacity": 4)", {0, 2, 3, 4}},
      {R"("capacity_factor": 1.3)", {0, 2, 3, 4}},  // 3.25, rounded up.
      {R"("capacity_factor": 0.4)", {3}},           // Exactly 1.
      {R"("capacity": 4, "drop_policy": "latest")", {0, 1, 2, 3}},
      {R"("capacity": 100)", {0, 1, 2, 3, 4}},
      {R"("capacity_factor": 1e30)", {0, 1, 2, 3, 4}},
  };
  for (const auto& [options, kept] : cases) {
    Probe probe(2, absl::StrCat(R"("top_k": 1, "normalize": false,)", options));
    probe.Route(logits);
    EXPECT_EQ(probe.cache.routing().TokensOf(0), kept) << options;
    EXPECT_EQ(probe.cache.dropped(), 5 - std::ssize(kept));
    EXPECT_EQ(probe.cache.choices().Load(2), (Counts{5, 0}));
    EXPECT_TRUE(
        probe.layer.router().traits().LooksAtOtherTokens(Mode::kInference));
  }
}

TEST(Capacity, DoesNotRenormaliseOrCountPaddingAndKeepsTheFirstAmongEquals) {
  Probe probe(4, R"("top_k": 2, "capacity_factor": 1)");
  const std::vector<uint8_t> mask = {0, 1, 0, 1};
  probe.batch.mask = mask;
  const OwnedRouting routing =
      probe.Route({9, 0, 0, 0, 1, 1, 0, 0, 9, 0, 0, 0, 1, 0, 1, 0});
  EXPECT_EQ(routing.offsets, (Counts{0, 0, 2, 2, 3}));
  EXPECT_EQ(routing.experts, (Ids{0, 1, 2}));
  EXPECT_THAT(routing.weights, Each(0.5F));
  EXPECT_EQ(probe.cache.dropped(), 1);
}

TEST(Capacity, ThatIsNotReachedChangesNothing) {
  const Sample sample = Sample::Random(30, 37);
  const auto run = [&](std::string_view changes) {
    const LayerConfig config = ConfigWith(kSmallLayer, changes).value();
    return RunBothPasses(RandomLayer(config).value(), sample).value();
  };
  EXPECT_OK(Compare(run(R"({"router": {"capacity": 100}})"), run("{}")));
}

TEST(Replay, TakesTheGivenExpertsWithLiveWeightsAndGradients) {
  const Probe probe(4, R"("top_k": 2)");
  Sample sample = Sample::Random(1, 4);
  sample.x = {2, 3, 0, 1};
  const auto replay = [&](const Ids& experts) {
    sample.replay =
        OwnedRouting::FromTopK(2, experts, Floats(experts.size(), 9)).value();
    return RunBothPasses(probe.layer, sample);
  };
  const Outcome outcome = replay({2, 3}).value();
  EXPECT_EQ(outcome.routing.experts, (Ids{2, 3}));
  EXPECT_THAT(outcome.routing.weights, Near({0.269, 0.731}, 1e-3));
  const Floats& gradient = outcome.gradients.at("router.weight");
  EXPECT_GT(std::abs(gradient[2 * 4]), 1e-3);
  EXPECT_NEAR(gradient[2 * 4], -gradient[3 * 4], 1e-5);
  EXPECT_NEAR(gradient[0], 0, 1e-6);
  EXPECT_REFUSED(replay({2, 4}), "expert 4");
  EXPECT_REFUSED(replay({2, 2}), "twice");
  EXPECT_REFUSED(replay({0, 1, 2, 3}), "offsets");
}

TEST(Replay, TakesTheRecordInTheCacheThatItFills) {
  Probe probe(4, R"("top_k": 2)");
  const std::vector<uint8_t> mask = {1, 0, 1};
  probe.batch.mask = mask;
  const OwnedRouting first = probe.Route({1, 2, 3, 4, 0, 0, 0, 0, 4, 3, 2, 1});
  probe.batch.replay = &probe.cache.choices();
  for (int pass = 0; pass < 2; ++pass) {
    const OwnedRouting again = probe.Route(Floats(12));
    EXPECT_EQ(again.offsets, first.offsets);
    EXPECT_EQ(again.experts, first.experts);
    EXPECT_THAT(again.weights, Each(0.5F));
  }
}

TEST(Recomputation, OfANoisyRouterRepeatsItsChoicesAndGradients) {
  for (const char* router : {R"("type": "noisy_top_k", "top_k": 2)",
                             R"("type": "sparse_mixer", "top_k": 2)"}) {
    const Probe probe(8, router);
    Sample sample = Sample::Random(64, 8);
    for (float& logit : sample.x) logit = 1 + 1e-3F * logit;
    sample.mode = Mode::kTraining;
    const Outcome first = RunBothPasses(probe.layer, sample).value();
    ++sample.random_counter;
    EXPECT_NE(RunBothPasses(probe.layer, sample).value().routing.experts,
              first.routing.experts);
    --sample.random_counter;
    EXPECT_OK(Compare(RunBothPasses(probe.layer, sample, 3).value(), first));
  }
}

}  // namespace
}  // namespace moe::kit

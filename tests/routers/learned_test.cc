// The routers that learn, observe, share or ask about memory, and the calls
// that route without running experts.

#include <cmath>
#include <cstdint>
#include <utility>
#include <vector>

#include "moe/training/trainer.h"
#include "tests/routers/probe.h"

namespace moe::kit {
namespace {

using ::testing::ElementsAre;

TEST(Cosine, IgnoresLengthsAndDividesByTheTemperature) {
  Probe probe(2, R"("type": "cosine", "top_k": 2)");
  probe.Set("router.embeddings", {5, 0, 1, 1});
  probe.Set("router.log_temperature", {std::log(0.5F)});
  EXPECT_THAT(probe.Route({3, 0, 0, 0.01F}).experts, ElementsAre(0, 1, 1, 0));
  const ConstTensor logits = probe.cache.logits();
  EXPECT_THAT(RowOf(logits, 0), Near({2, std::sqrt(2.0F)}));
  EXPECT_THAT(RowOf(logits, 1), Near({0, std::sqrt(2.0F)}));
}

// Normal logits, of which the first experts' are far higher.
Floats Skewed(int64_t tokens, int64_t experts, uint64_t seed) {
  Floats logits = NormalValues(tokens * experts, seed);
  for (size_t i = 0; i < logits.size(); ++i) logits[i] -= 0.5F * (i % experts);
  return logits;
}

TEST(Quantile, EvensOutTheLoadInAFewStepsAndCountsAPassOnce) {
  const auto train = [](bool recompute) {
    Trainer trainer =
        Trainer::Create(Probe(8, R"("type": "quantile", "top_k": 2)").layer)
            .value();
    Context context(2);
    std::vector<double> ratios;
    for (uint64_t step = 0; step < 6; ++step) {
      for (const uint64_t part : {0, 1}) {
        const Floats x = Skewed(500, 8, 2 * step + part);
        Floats y(x.size());
        const Batch batch = {.x = {x.data(), 500, 8}};
        EXPECT_OK(trainer.Forward(context, batch, {y.data(), 500, 8}));
        if (!recompute || part == 1) continue;
        EXPECT_OK(trainer.Recompute(context, batch, trainer.last_cache(),
                                    {y.data(), 500, 8}));
        EXPECT_TRUE(trainer.last_cache().observed().empty());
      }
      ratios.push_back(trainer.UpdateRouter().value());
    }
    return ratios;
  };
  const std::vector<double> ratios = train(false);
  EXPECT_GT(ratios.front(), 2.5);
  EXPECT_LT(ratios.back(), 1.2);
  EXPECT_EQ(train(true), ratios);
}

TEST(Quantile, MovesEachThresholdToItsQuantile) {
  Probe probe(2, R"("type": "quantile", "top_k": 1, "momentum": 0.5)");
  probe.batch.mode = Mode::kTraining;
  // The bars are 0, and expert 0's third largest lead is 2.
  probe.Route({4, 0, 3, 0, 2, 0, 1, 0});
  const Routing routing = probe.cache.routing();
  ASSERT_OK(
      probe.layer.UpdateRouter(routing.Load(2), 4, probe.cache.observed()));
  EXPECT_THAT(probe.Get("router.thresholds"), Near({0.5F, -0.5F}));
}

TEST(BatchAware, SharesAPoolAmongTheTokensOfADecodingStep) {
  Probe probe(4, R"("type": "batch_aware", "top_k": 2, "keep": 1)");
  const Floats logits = {3, 1, 2, 0, 1, 3, 0, 2};
  EXPECT_THAT(probe.Route(logits).experts, ElementsAre(0, 1, 1, 0));
  const std::vector<int64_t> two_sequences = {0, 1, 2};
  probe.batch.sequence_offsets = two_sequences;
  EXPECT_THAT(probe.Route(logits).experts, ElementsAre(0, 1, 1, 0));
  // Tokens of one sequence are decoded in turn, each with its own best K.
  const std::vector<int64_t> one_sequence = {0, 2};
  probe.batch.sequence_offsets = one_sequence;
  EXPECT_THAT(probe.Route(logits).experts, ElementsAre(0, 2, 1, 3));
}

TEST(BatchAware, StaysInATokensGroups) {
  Probe probe(4, R"("type": "batch_aware", "top_k": 2, "keep": 1,
                    "node_groups": 2, "max_nodes_per_token": 1)");
  EXPECT_THAT(probe.Route({3, 2, 0, 0, 0, 0, 2, 3}).experts, ElementsAre(0, 3));
}

Floats Logs(Floats values) {
  for (float& value : values) value = std::log(value);
  return values;
}

TEST(CacheAware, SwapsOnlyANearTieForAResidentExpert) {
  // The handicaps are 0.25 * 0.4, and then 0.25 * 0.4125.
  Probe probe(4, R"("type": "cache_aware", "top_k": 2, "strength": 0.25)");
  const Floats logits = Logs({0.6, 0.2, 0.15, 0.05, 0.6, 0.25, 0.1, 0.05});
  EXPECT_THAT(probe.Route(logits).experts, ElementsAre(0, 1, 0, 1));
  const std::vector<uint8_t> resident = {0, 0, 1, 1};
  probe.batch.resident = resident;
  const OwnedRouting routing = probe.Route(logits);
  EXPECT_THAT(routing.experts, ElementsAre(0, 2, 0, 1));
  EXPECT_NEAR(routing.weights[0], 0.8, 1e-5);
}

TEST(RouterState, IsTheCallersAndARecomputationLeavesItAlone) {
  Trainer trainer =
      Trainer::Create(Probe(2, R"("type": "cache_aware", "top_k": 1)").layer)
          .value();
  Context context(1);
  const Floats x = Logs({0.6, 0.4, 0.7, 0.3, 0.5, 0.5, 0.1, 0.9});
  const std::vector<uint8_t> mask = {1, 1, 0, 1};
  const std::vector<int64_t> offsets = {0, 2, 3, 4};
  Floats y(x.size());
  Floats state = {0.8, 1, 5, 1, 0, 0};
  Batch batch = {.x = {x.data(), 4, 2},
                 .mask = mask,
                 .sequence_offsets = offsets,
                 .router_state = state,
                 .next_router_state = state};
  ASSERT_OK(trainer.Forward(context, batch, {y.data(), 4, 2}));
  EXPECT_THAT(state, Near({0.7, 3, 5, 1, 0.9, 1}));
  ASSERT_OK(trainer.Recompute(context, batch, trainer.last_cache(),
                              {y.data(), 4, 2}));
  EXPECT_THAT(state, Near({0.7, 3, 5, 1, 0.9, 1}));
  EXPECT_THAT(trainer.last_cache().real_batch().router_state,
              Near({0.8, 1, 5, 1, 0, 0}));
  batch.router_state = batch.router_state.first(2);
  EXPECT_REFUSED(trainer.Forward(context, batch, {y.data(), 4, 2}),
                 "keeps 2 for each of 3 sequences");
}

TEST(RouteLogits, GivesWhatALayerGivesForThoseLogits) {
  const Floats logits = NormalValues(5 * 6, 1);
  const std::vector<uint8_t> mask = {1, 0, 1, 1, 1};
  Context context(1);
  for (const char* type : {"softmax_top_k", "noisy_top_k", "batch_aware"}) {
    Probe probe(6, absl::StrCat(R"("top_k": 2, "type": ")", type, "\""));
    probe.batch.mask = mask;
    const OwnedRouting expected = probe.Route(logits);
    const OwnedRouting got = RouteLogits(context, {.type = type, .top_k = 2},
                                         {logits.data(), 5, 6}, {.mask = mask})
                                 .value();
    EXPECT_EQ(got.offsets, expected.offsets) << type;
    EXPECT_EQ(got.experts, expected.experts) << type;
    EXPECT_EQ(got.weights, expected.weights) << type;
  }
  EXPECT_REFUSED(RouteLogits(context, {.top_k = 7}, {logits.data(), 5, 6}),
                 "top_k");
  EXPECT_REFUSED(Probe(5, R"("top_k": 2)")
                     .layer.RouteLogits(context, {}, {logits.data(), 5, 6},
                                        context.scratch()),
                 "the logits is [5, 6], but must be [5, 5]");
}

// A probe's logits are its input, so the two gradients are the same.
TEST(BackwardRoute, GivesTheGradientOfGivenLogitsOrOfTheInput) {
  const Floats x = NormalValues(3 * 4, 1);
  const std::vector<uint8_t> mask = {1, 0, 1};
  const Batch batch = {.x = {x.data(), 3, 4}, .mask = mask};
  Context context(1);
  for (const char* type : {"softmax_top_k", "quantile"}) {
    Probe probe(4, absl::StrCat(R"("top_k": 2, "type": ")", type, "\""));
    const auto gradients_with = [&](ConstTensor logits) {
      Floats of_x(x.size(), NAN);
      Floats of_logits(x.size(), NAN);
      Gradients none;
      EXPECT_OK(probe.layer.Route(context, batch, probe.cache, logits));
      EXPECT_OK(probe.layer.BackwardRoute(
          context, probe.cache, Floats{1, 0, 0, 1}, {of_x.data(), 3, 4},
          {of_logits.data(), 3, 4}, none));
      return std::pair(of_x, of_logits);
    };
    const auto [through_weight, expected] = gradients_with({});
    const auto [untouched, got] = gradients_with(batch.x);
    const Routing routing = probe.cache.routing();
    EXPECT_NEAR(got[routing.experts[0]],
                routing.weights[0] * routing.weights[1], 1e-6);
    EXPECT_EQ(got, expected);
    EXPECT_EQ(through_weight, expected);
    EXPECT_EQ(untouched, Floats(x.size()));
  }
}

}  // namespace
}  // namespace moe::kit

// The routers that make their own choice, against values worked out from their
// published definitions.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <vector>

#include "moe/plugin/router.h"
#include "tests/routers/probe.h"

namespace moe::kit {
namespace {

using Counts = std::vector<int64_t>;
using ::testing::AllOf;
using ::testing::Each;
using ::testing::Gt;
using ::testing::Lt;

Floats Logs(Floats values) {
  for (float& value : values) value = std::log(value);
  return values;
}

Floats Repeated(const Floats& row, int times) {
  Floats rows;
  for (int i = 0; i < times; ++i)
    rows.insert(rows.end(), row.begin(), row.end());
  return rows;
}

TEST(ExpertChoice, GivesEachExpertItsBestTokensInTraining) {
  // Each of three experts takes one of three tokens. Token 0 is the best for
  // two of them, and token 1 for none.
  const Floats logits = Logs({0.5, 0.45, 0.05, 0.4, 0.25, 0.35, 0.1, 0.2, 0.7});
  Probe probe(3, R"("type": "expert_choice", "top_k": 1)");
  probe.batch.mode = Mode::kTraining;
  const OwnedRouting trained = probe.Route(logits);
  EXPECT_EQ(trained.offsets, (Counts{0, 2, 2, 3}));
  EXPECT_EQ(trained.experts, (Ids{0, 1, 2}));
  EXPECT_THAT(trained.weights, Near({0.5, 0.45, 0.7}));

  probe.batch.mode = Mode::kInference;
  EXPECT_EQ(probe.Route(logits).experts, (Ids{0, 0, 2}));
  EXPECT_FALSE(
      probe.layer.router().traits().LooksAtOtherTokens(Mode::kInference));
  Probe always(3, R"("type": "expert_choice", "top_k": 1,
                     "inference": "expert_choice")");
  EXPECT_EQ(always.Route(logits).offsets, trained.offsets);
}

TEST(ExpertChoice, LoadsExpertsEvenlyEvenIfAllTokensTie) {
  Probe probe(8, R"("type": "expert_choice", "top_k": 3)");
  probe.batch.mode = Mode::kTraining;
  for (const Floats& logits : {NormalValues(8 * 101, 1), Floats(8 * 101)}) {
    probe.Route(logits);
    EXPECT_THAT(probe.cache.routing().Load(8), Each(38));  // 37.9, rounded up.
  }
  EXPECT_EQ(probe.cache.routing().TokensOf(5).back(), 37);
}

TEST(Hash, SpreadsIdsEvenlyWhateverTheLogits) {
  Ids ids(4000);
  std::iota(ids.begin(), ids.end(), 0);
  Probe probe(10, R"("type": "hash", "top_k": 3)");
  probe.batch.token_ids = ids;
  const Ids experts = probe.Route(Floats(40'000)).experts;
  // 1200 each, with a standard deviation of 29.
  EXPECT_THAT(probe.cache.routing().Load(10), Each(AllOf(Gt(1090), Lt(1310))));
  EXPECT_EQ(probe.Route(NormalValues(40'000, 1)).experts, experts);

  const Ids moved = {7};
  probe.batch.token_ids = moved;
  EXPECT_EQ(probe.Route(Floats(10)).experts, Ids(&experts[21], &experts[24]));
  Probe reseeded(10, R"("type": "hash", "top_k": 3, "hash_seed": 1)");
  reseeded.batch.token_ids = ids;
  EXPECT_NE(reseeded.Route(Floats(40'000)).experts, experts);
}

TEST(Hash, KeepsItsChoiceUnderAnotherSeedOfTheLayer) {
  Probe probe(10, R"("type": "hash", "top_k": 3)");
  const Ids ids = {0, 1, 2, 3};
  probe.batch.token_ids = ids;
  const Ids experts = probe.Route(Floats(40)).experts;
  LayerConfig config = probe.layer.config();
  ++config.seed;
  probe.layer = MoELayer::Create(config).value();
  EXPECT_EQ(probe.Route(Floats(40)).experts, experts);
}

TEST(Hash, ReadsItsTableAndWeighsByScore) {
  Probe probe(4, R"("type": "hash", "top_k": 2, "vocab_size": 3,
                    "score": "sqrt_softplus", "scale": 1.5)");
  probe.Set("router.table", {0, 1, 3, 2, 1, 3});
  const Ids ids = {2, 1};
  probe.batch.token_ids = ids;
  const float one = std::log(std::exp(1.0F) - 1);  // Its softplus is 1.
  const float four = std::log(std::exp(4.0F) - 1);
  const OwnedRouting routing = probe.Route({9, one, 9, four, 9, 9, 0, 0});
  EXPECT_EQ(routing.experts, (Ids{1, 3, 3, 2}));
  EXPECT_THAT(routing.weights, Near({0.5, 1, 0.75, 0.75}));
}

TEST(Hash, RefusesMissingIdsAndABadTable) {
  Probe probe(4, R"("type": "hash", "top_k": 2, "vocab_size": 4)");
  probe.Set("router.table", {0, 1, 2, 4, 1, 1, 0.5, 1});
  EXPECT_REFUSED(probe.TryRoute(Floats(4)), "token ids");
  const auto route = [&](int32_t id) {
    probe.batch.token_ids = {&id, 1};
    return probe.TryRoute(Floats(4));
  };
  EXPECT_OK(route(0));
  EXPECT_REFUSED(route(1), "row 1 of router.table holds 4");
  EXPECT_REFUSED(route(2), "twice");
  EXPECT_REFUSED(route(3), "holds 0.5");
  EXPECT_REFUSED(route(4), "router.vocab_size is 4");
  EXPECT_REFUSED(route(-1), "the id -1");
  probe.batch.top_k = 3;
  EXPECT_REFUSED(route(0), "only 2 experts");
}

TEST(Relu, UsesThePositiveLogitsAsTheyAre) {
  const OwnedRouting routing = Probe(3, R"("type": "relu", "top_k": 1)")
                                   .Route({2, -1, 0.5, -1, 0, -3, 0, 4, 0});
  EXPECT_EQ(routing.offsets, (Counts{0, 2, 2, 3}));
  EXPECT_EQ(routing.experts, (Ids{0, 2, 1}));
  EXPECT_EQ(routing.weights, (Floats{2, 0.5, 4}));
}

TEST(Relu, RefusesAnotherK) {
  Probe probe(3, R"("type": "relu", "top_k": 1)");
  probe.batch.top_k = 2;
  EXPECT_REFUSED(probe.TryRoute({1, 2, 3}), "top_k is 2");
}

TEST(Relu, PenalisesBusyExpertsMoreAndOnlyInTraining) {
  const Probe probe(3, R"("type": "relu", "top_k": 1, "initial_penalty": 0.4)");
  Sample sample = Sample::Random(2, 3);
  sample.x = {1, 2, -1, 3, -1, -1};
  sample.grad_y.assign(6, 0);
  EXPECT_THAT(RunBothPasses(probe.layer, sample).value().grad_x, Each(0.0F));
  sample.mode = Mode::kTraining;
  // The even load is 2/3, so f = [3, 1.5, 0], and the gradient is 0.4 / 2 * f.
  EXPECT_THAT(RunBothPasses(probe.layer, sample).value().grad_x,
              Near({0.6, 0.3, 0, 0.6, 0, 0}));
}

TEST(Relu, AdaptsItsPenaltyToTheTarget) {
  Probe probe(3, R"("type": "relu", "top_k": 1, "initial_penalty": 0.5)");
  const auto after = [&](const Counts& load) {
    EXPECT_OK(probe.layer.UpdateRouter(load, 10));
    return probe.Get("router.penalty");
  };
  EXPECT_THAT(after({9, 1, 1}), Near({0.6}));
  EXPECT_THAT(after({8, 1, 1}), Near({0.6}));
  EXPECT_THAT(after({7, 1, 1}), Near({0.5}));
}

TEST(Sinkhorn, BalancesInTrainingAndNotAtInference) {
  // All prefer expert 0. Scaling column 1 by exp(2.5) makes the columns equal,
  // by symmetry, and moves the two tokens that care least.
  const Floats logits = {4, 0, 1, 0, 3, 0, 2, 0};
  Probe probe(2, R"("type": "sinkhorn", "top_k": 1)");
  EXPECT_EQ(probe.Route(logits).experts, (Ids{0, 0, 0, 0}));
  probe.batch.mode = Mode::kTraining;
  const OwnedRouting routing = probe.Route(logits);
  EXPECT_EQ(routing.experts, (Ids{0, 1, 0, 1}));
  EXPECT_THAT(routing.weights, Near({0.98201, 0.5, 0.95257, 0.5}));  // Sigmoid.
}

TEST(Sinkhorn, EvensOutASkewedBatchAndWeighsBySoftmaxIfKIsMoreThanOne) {
  Floats logits = NormalValues(8 * 1000, 1);
  for (size_t i = 0; i < logits.size(); ++i) logits[i] += 100 + 0.7F * (i % 8);
  Probe probe(8, R"("type": "sinkhorn", "top_k": 2)");
  EXPECT_THAT(probe.Route(Logs({1, 1, 1, 1, 1, 1, 10, 4})).weights,
              Near({0.5, 0.2}));
  probe.batch.mode = Mode::kTraining;
  probe.Route(logits);
  EXPECT_THAT(probe.cache.routing().Load(8), Each(AllOf(Gt(215), Lt(285))));
}

TEST(NoisyTopK, IsTheSoftmaxOfTheLargestLogitsAtInference) {
  const OwnedRouting routing =
      Probe(4, R"("type": "noisy_top_k", "top_k": 2)").Route({0, 3, 1, 2});
  EXPECT_EQ(routing.experts, (Ids{1, 3}));
  EXPECT_THAT(routing.weights, Near({0.731059, 0.268941}));
}

TEST(NoisyTopK, AddsNormalNoiseScaledByTheSoftplusOfASecondProjection) {
  constexpr int kTokens = 20'000;
  Probe probe(2, R"("type": "noisy_top_k", "top_k": 2)");
  probe.Set("router.extra_weight", {0, 0, 2, 0});
  probe.batch.mode = Mode::kTraining;
  probe.Route(Repeated({1, 0}, kTokens));
  // The log of the weights' ratio is the difference of the noisy logits.
  double sum = 0;
  double squares = 0;
  for (int token = 0; token < kTokens; ++token) {
    const Routing& routing = probe.cache.routing();
    const double gap =
        std::log(routing.WeightOf(token, 0) / routing.WeightOf(token, 1));
    ASSERT_EQ(routing.ExpertsOf(token).front(), gap >= 0 ? 0 : 1);
    sum += gap;
    squares += (gap - 1) * (gap - 1);
  }
  EXPECT_NEAR(sum / kTokens, 1, 0.05);
  // softplus(0) and softplus(2).
  EXPECT_NEAR(std::sqrt(squares / kTokens), std::hypot(0.6931, 2.1269), 0.04);
}

TEST(SparseMixer, SharesEachRoundAmongTheNearTies) {
  Probe probe(4, R"("type": "sparse_mixer", "top_k": 2, "jitter": 0.1)");
  // Token 0: 2 and 1.7 are within 20%, and then 1.7 and 1.5 are.
  // Token 1: gaps count relative to the logit that is larger in magnitude.
  const OwnedRouting routing =
      probe.Route({1.5, 2, 0, 1.7, -1, -1.24, -5, -1.3});
  EXPECT_EQ(routing.experts, (Ids{1, 3, 0, 1}));
  // The sigmoids of 0.3, 0.2, 0.24 and 0.06.
  EXPECT_THAT(routing.weights, Near({0.574443, 0.549834, 0.559714, 0.514996}));
  EXPECT_EQ(probe.Route({1, 5, 3, 0}).weights, (Floats{1, 1}));
}

TEST(SparseMixer, SamplesByShareAndCutsThreeInFourOfTheRunnersUp) {
  constexpr int kTokens = 20'000;
  Probe probe(3, R"("type": "sparse_mixer", "top_k": 1, "jitter": 0.1)");
  probe.batch.mode = Mode::kTraining;
  const OwnedRouting routing =
      probe.Route(Repeated({10 + std::log(1.5F), 10, 8}, kTokens));
  const auto share_with = [&](float weight) {
    return std::ranges::count_if(
               routing.weights,
               [&](float other) { return std::abs(other - weight) < 1e-5; }) /
           double{kTokens};
  };
  EXPECT_NEAR(share_with(0.6), 0.6, 0.01);
  EXPECT_NEAR(share_with(0.4), 0.1, 0.01);
  EXPECT_NEAR(share_with(0.4 / 3), 0.3, 0.01);
  EXPECT_EQ(probe.cache.routing().Load(3)[2], 0);
}

TEST(SparseMixer, HasTheGradientOfTheUncutWeight) {
  const Probe probe(3, R"("type": "sparse_mixer", "top_k": 2, "jitter": 0.5)");
  Sample sample = Sample::Random(200, 3);
  sample.mode = Mode::kTraining;
  const Outcome trained = RunBothPasses(probe.layer, sample).value();
  sample.mode = Mode::kInference;
  sample.replay = trained.routing;
  const Outcome uncut = RunBothPasses(probe.layer, sample).value();
  EXPECT_NE(trained.routing.weights, uncut.routing.weights);
  EXPECT_THAT(trained.gradients.at("router.weight"),
              Near(uncut.gradients.at("router.weight")));
}

}  // namespace
}  // namespace moe::kit

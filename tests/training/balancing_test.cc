// Load statistics, the bias update and the auxiliary losses.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <span>
#include <vector>

#include "moe/training/auxiliary_losses.h"
#include "moe/training/load_statistics.h"
#include "tests/training/fixtures.h"

namespace moe {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::FloatNear;
using ::testing::Pointwise;

constexpr AuxiliaryWeights kAllLosses = {0.7, 1.3, 0.2};
constexpr const char* kBias = "router.selection_bias";

Load LoadOf(std::vector<int64_t> counts) {
  Load load;
  load.counts = std::move(counts);
  load.tokens = load.assignments() / 2;
  return load;
}

TEST(LoadStatistics, EvaluationAndRecomputationAddNothing) {
  Context context(1);
  Trainer trainer = NewTrainer();
  Example example(8, 1);
  const Tensor y = example.View(example.y);
  Cache light(Cache::Keep::kRouting);
  ASSERT_OK(trainer.Forward(context, example.batch(), y, &light));
  ASSERT_OK(trainer.Recompute(context, example.batch(), light, y));
  ASSERT_OK(trainer.Backward(context, example.View(example.grad_y), {}));
  Cache evaluated;
  ASSERT_OK(trainer.layer().Forward(context, example.batch(), y, &evaluated));
  trainer.load().Record(evaluated);

  EXPECT_EQ(trainer.load().window().assignments(), 16);
  EXPECT_EQ(trainer.load().window().tokens, 8);
  EXPECT_EQ(trainer.load().lifetime(), trainer.load().window());
  EXPECT_EQ(trainer.last_load().counts,
            trainer.last_cache().routing().Load(kExperts));
  EXPECT_EQ(trainer.progress().random_counter, 1);

  LoadStatistics alone(kExperts);
  alone.Record(light);
  EXPECT_EQ(alone.window(), trainer.last_load());
}

TEST(LoadStatistics, RecomputationRepeatsEachRoutersNoise) {
  Context context(1);
  for (const std::string& router : Registry<Router>::Global().Names()) {
    Trainer trainer = NewTrainer(TinyConfig(router));
    Example first(64, 1);
    Example again(64, 1);
    Cache light(Cache::Keep::kRouting);
    ASSERT_OK(first.ForwardAndBackward(context, trainer));
    ASSERT_OK(
        trainer.Forward(context, first.batch(), first.View(first.y), &light));
    ASSERT_OK(again.ForwardAndBackward(context, trainer));
    ASSERT_OK(
        trainer.Recompute(context, again.batch(), light, again.View(again.y)));
    EXPECT_EQ(first.y, again.y) << router;
  }
}

TEST(LoadStatistics, CountsThatDifferByOneInBillionsSteerTheBias) {
  for (const int64_t mean : {int64_t{1000}, int64_t{1} << 55}) {
    Trainer trainer = NewTrainer();
    trainer.load().Add(LoadOf({mean + 1, mean - 1, mean, mean}));
    EXPECT_DOUBLE_EQ(trainer.UpdateRouter().value(), 1 + 1.0 / mean);
    EXPECT_THAT(ValuesOf(trainer, kBias), ElementsAre(-0.001F, 0.001F, 0, 0));
  }
}

TEST(LoadStatistics, TheUpdateStartsAWindowAndResetsAreSeparate) {
  Trainer trainer = NewTrainer();
  LoadStatistics& load = trainer.load();
  load.Add(LoadOf({6, 2, 0, 0}));
  EXPECT_EQ(trainer.UpdateRouter().value(), 3);
  const std::vector<float> bias = ValuesOf(trainer, kBias);
  EXPECT_EQ(load.window(), Load(kExperts));
  EXPECT_THAT(load.lifetime().Shares(), ElementsAre(0.75, 0.25, 0, 0));
  EXPECT_EQ(load.lifetime().IdleExperts(), 2);

  load.Add(LoadOf({0, 0, 1, 1}));
  load.ResetWindow();
  EXPECT_THAT(load.lifetime().counts, ElementsAre(6, 2, 1, 1));
  EXPECT_EQ(trainer.UpdateRouter().value(), 1);

  load.Add(LoadOf({2, 0, 0, 0}));
  load.ResetLifetime();
  EXPECT_THAT(load.lifetime().Shares(), Each(0));
  EXPECT_THAT(load.window().counts, ElementsAre(2, 0, 0, 0));
  EXPECT_EQ(ValuesOf(trainer, kBias), bias);
}

TEST(Padding, ChangesNoLossCountBiasOrGradient) {
  Context context(1);
  Example alone(3, 1);
  Example padded(8, 2);
  padded.mask = {0, 1, 0, 0, 1, 1, 0, 0};
  std::ranges::fill(padded.x, NAN);
  std::ranges::fill(padded.grad_y, NAN);
  int64_t from = 0;
  for (const int64_t to : {1, 4, 5}) {
    std::copy_n(&alone.x[from * kWidth], kWidth, &padded.x[to * kWidth]);
    std::copy_n(&alone.grad_y[from++ * kWidth], kWidth,
                &padded.grad_y[to * kWidth]);
  }
  Trainer a = NewTrainer(TinyConfig(), {.auxiliary = kAllLosses});
  Trainer b = NewTrainer(TinyConfig(), {.auxiliary = kAllLosses});
  ASSERT_OK(alone.ForwardAndBackward(context, a));
  ASSERT_OK(padded.ForwardAndBackward(context, b));

  EXPECT_GT(a.last_losses().total(), 1);
  EXPECT_EQ(a.last_losses().total(), b.last_losses().total());
  EXPECT_EQ(a.load().window(), b.load().window());
  for (const NamedGradient& named : a.NamedGradients()) {
    EXPECT_TRUE(
        std::ranges::equal(named.gradient, b.GradientOf(named.name).value()))
        << named.name;
  }
  EXPECT_EQ(a.Step(context).value().load_ratio,
            b.Step(context).value().load_ratio);
  EXPECT_EQ(ValuesOf(a, kBias), ValuesOf(b, kBias));
}

TEST(Padding, ABatchOfNothingElseGivesZeros) {
  Context context(1);
  for (const int64_t tokens : {0, 5}) {
    Trainer trainer = NewTrainer(TinyConfig(), {.auxiliary = kAllLosses});
    Example example(tokens, 1);
    example.mask.assign(tokens, 0);
    std::ranges::fill(example.x, NAN);
    ASSERT_OK(example.ForwardAndBackward(context, trainer));
    EXPECT_EQ(trainer.last_losses().total(), 0);
    for (const NamedGradient& named : trainer.NamedGradients()) {
      EXPECT_THAT(named.gradient, Each(0)) << named.name;
    }
    EXPECT_EQ(trainer.Step(context).value().load_ratio, 1);
    EXPECT_THAT(ValuesOf(trainer, kBias), Each(0));
  }
}

struct Logits {
  AuxiliaryLosses Losses(const AuxiliaryWeights& weights = {1, 1, 1}) {
    Context context(1);
    const int64_t tokens = std::ssize(values) / experts;
    gradient.assign(values.size(), NAN);
    return ComputeAuxiliaryLosses(
               context,
               {{values.data(), tokens, experts}, offsets, score, top_k},
               weights, {gradient.data(), tokens, experts})
        .value();
  }

  std::vector<float> values;
  int64_t experts = 2;
  int64_t top_k = 1;
  Score score = Score::kSoftmax;
  std::vector<int64_t> offsets;
  std::vector<float> gradient;
};

TEST(AuxiliaryLosses, ApplySoftmaxOnce) {
  const float z = std::log(9.0F);
  const AuxiliaryLosses losses = Logits{{z, 0, z, 0, z, 0}}.Losses();
  EXPECT_NEAR(losses.batch_balance, 1.8, 1e-6);
  EXPECT_NEAR(losses.sequence_balance, 1.8, 1e-6);
  EXPECT_NEAR(losses.z, std::pow(std::log(10), 2), 1e-5);
}

TEST(AuxiliaryLosses, AnEvenBatchCanHoldUnevenSequences) {
  const float z = std::log(9.0F);
  Logits logits = {.values = {z, 0, z, 0, 0, z, 0, z}, .offsets = {0, 2, 2, 4}};
  const AuxiliaryLosses losses = logits.Losses({0.5, 2, 0});
  EXPECT_NEAR(losses.batch_balance, 0.5, 1e-6);
  EXPECT_NEAR(losses.sequence_balance, 2 * 1.8, 1e-6);
  EXPECT_EQ(losses.z, 0);
}

TEST(AuxiliaryLosses, EvenLoadGivesOneForAnyK) {
  Logits logits = {{1, 1, 0, 0, 0, 0, 1, 1}, 4, 2, Score::kSigmoid};
  EXPECT_NEAR(logits.Losses().batch_balance, 1, 1e-6);
}

TEST(AuxiliaryLosses, SinkingAllScoresIsNoEscape) {
  for (const float low : {-60, -200}) {
    Logits logits = {.values = {low, low - 1}, .score = Score::kSigmoid};
    EXPECT_NEAR(logits.Losses({1}).batch_balance, 2 * 0.7310586, 1e-5);
    EXPECT_THAT(logits.gradient,
                Pointwise(FloatNear(1e-5), {0.3932239, -0.3932239}));
  }
}

TEST(AuxiliaryLosses, GradientsMatchFiniteDifferences) {
  constexpr float kStep = 1.0F / 64;
  for (const Score score :
       {Score::kSoftmax, Score::kSigmoid, Score::kSqrtSoftplus}) {
    Logits logits = {{}, 5, 2, score, {0, 2, 6}};
    // No two in a row are so close that a step would change the top K.
    for (int i = 0; i < 30; ++i)
      logits.values.push_back((i * i + 3 * i) % 67 * 0.07F - 2);
    logits.Losses(kAllLosses);
    const std::vector<float> gradient = logits.gradient;
    for (size_t i = 0; i < gradient.size(); ++i) {
      const auto loss_at = [&](float change) {
        Logits moved = logits;
        moved.values[i] += change;
        return moved.Losses(kAllLosses).total();
      };
      EXPECT_NEAR(gradient[i], (loss_at(kStep) - loss_at(-kStep)) / (2 * kStep),
                  3e-5)
          << "logit " << i;
    }
  }
}

TEST(AuxiliaryLosses, RefuseWhatDoesNotFit) {
  Context context(1);
  std::array<float, 4> values = {};
  const ConstTensor logits(values.data(), 2, 2);
  const std::array<int64_t, 2> offsets = {0, 3};
  EXPECT_REFUSED(ComputeAuxiliaryLosses(context, {logits, offsets}, {1}),
                 "sequence_offsets");
  EXPECT_REFUSED(
      ComputeAuxiliaryLosses(context, {.logits = logits, .top_k = 3}, {1}),
      "top_k is 3");
  EXPECT_REFUSED(
      ComputeAuxiliaryLosses(context, {logits}, {1}, {values.data(), 1, 2}),
      "[2, 2]");
  EXPECT_REFUSED(ComputeAuxiliaryLosses(context, {logits}, {.z = -1}),
                 "z loss is -1");
}

TEST(AuxiliaryLosses, ARoutersOwnIsReportedAndScalesWithTheRest) {
  LayerConfig config = TinyConfig("relu");
  config.router.options["initial_penalty"] = 0.5;
  Context context(2);
  const auto run = [&](float scale) {
    Trainer trainer = NewTrainer(config, {.auxiliary = {.router = scale}});
    Example example(20, 1);
    for (float& value : example.grad_y) value *= scale;
    EXPECT_OK(example.ForwardAndBackward(context, trainer));
    const Routing& routing = trainer.last_cache().routing();
    double penalty = 0;
    for (int64_t i = 0; i < routing.assignments(); ++i) {
      const double even_load = 20.0 * 2 / kExperts;
      penalty += 0.5 / 20 * routing.weights[i] *
                 trainer.last_load().counts[routing.experts[i]] / even_load;
    }
    EXPECT_GT(penalty, 0.1);
    EXPECT_NEAR(trainer.last_losses().total() / scale, penalty, 1e-6);
    for (float& value : example.grad_x) value /= scale;
    return example.grad_x;
  };
  EXPECT_EQ(run(1024), run(1));
}

TEST(AuxiliaryLosses, AloneTheyEvenOutASkewedRouter) {
  Context context(1);
  Trainer trainer = NewTrainer(
      TinyConfig("softmax_top_k"),
      {.adamw = {.learning_rate = 0.003}, .auxiliary = {.batch_balance = 1}});
  Example example(256, 1);
  // Every token leans towards expert 0.
  const std::vector<float> router = ValuesOf(trainer, "router.weight");
  for (size_t i = 0; i < example.x.size(); ++i) {
    example.x[i] += 4 * router[i % kWidth];
  }
  std::ranges::fill(example.grad_y, 0.0F);
  std::vector<double> ratios;
  for (int step = 0; step < 150; ++step) {
    ASSERT_OK(example.ForwardAndBackward(context, trainer));
    ratios.push_back(trainer.Step(context).value().load_ratio);
  }
  EXPECT_GT(ratios.front(), 1.6);
  EXPECT_LT(ratios.back(), 1.15);
}

}  // namespace
}  // namespace moe

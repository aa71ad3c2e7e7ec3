// AdamW, clipping and freezing.

#include "moe/training/adamw.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <limits>
#include <span>
#include <string>
#include <vector>

#include "moe/config/json.h"
#include "tests/kit/backends.h"
#include "tests/kit/targets.h"
#include "tests/training/fixtures.h"

namespace moe {
namespace {

using ::testing::DoubleNear;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::FloatNear;
using ::testing::Optional;
using ::testing::Pointwise;

std::vector<float> PreciseWeights(const AdamWState& state) {
  const std::span<const float> master =
      state.values(AdamWState::kMasterWeights);
  if (master.empty()) return state.parameter().ToFloats();
  return {master.begin(), master.end()};
}

// One parameter and its optimizer.
struct Lone {
  Lone(std::vector<int64_t> shape, const std::vector<float>& values,
       std::string_view format = "f32")
      : parameter(parameters.AddHost({.name = "w",
                                      .shape = std::move(shape),
                                      .format = *Format::FromName(format)})),
        optimizer(AdamW::Create(parameters).value()) {
    EXPECT_OK(parameter->Assign(context, values));
  }

  void SetGradient(const std::vector<float>& values) {
    std::ranges::copy(values, optimizer.gradients().Of(*parameter).begin());
  }
  std::vector<float> Kept(AdamWState::Array array) const {
    const std::span<const float> values = optimizer.states()[0].values(array);
    return {values.begin(), values.end()};
  }

  Context context{1};
  ParameterSet parameters;
  Parameter* parameter;
  AdamW optimizer;
};

// As in make_adamw_fixture.py.
constexpr int kValuesPerExpert = 2 * 19;

std::vector<float> Pattern(int salt, float factor = 1, int busy_experts = 3) {
  std::vector<float> values(3 * kValuesPerExpert);
  for (int i = 0; i < busy_experts * kValuesPerExpert; ++i) {
    values[i] =
        factor * ((i * 37 + salt * salt * 11 + i * salt) % 101 - 50) / 64;
  }
  return values;
}

void ExpectPyTorchsResult(const std::string& name, const AdamWOptions& options,
                          double max_norm) {
  const Json::Value fixture =
      ReadJsonFile("tests/training/adamw_fixture.json").value();
  std::vector<float> expected;
  for (const Json::Value& value : fixture[name]) {
    expected.push_back(value.asFloat());
  }
  kit::OnEachTarget([&](std::string_view target) {
    for (const std::string format : {"f32", "bf16", "f16"}) {
      Lone lone({3, 2, 19}, Pattern(0), format);
      for (int step = 1; step <= 100; ++step) {
        lone.SetGradient(
            Pattern(step, step % 3 == 0 ? 4 : 1, step > 20 ? 1 : 2));
        if (max_norm > 0) {
          ASSERT_OK(ClipByGlobalNorm(lone.context, std::array{&lone.optimizer},
                                     max_norm));
        }
        ASSERT_OK(lone.optimizer.Step(lone.context, options));
      }
      EXPECT_THAT(PreciseWeights(lone.optimizer.states()[0]),
                  Pointwise(FloatNear(1e-6), expected))
          << target << ", " << format;
    }
  });
}

TEST(AdamW, MatchesPyTorchOver100StepsWithIdleExperts) {
  ExpectPyTorchsResult("defaults", {}, 0);
}

TEST(AdamW, MatchesPyTorchWithClippingAndOtherOptions) {
  ExpectPyTorchsResult("clipped", {0.02, 0.8, 0.95, 1e-3, 0.1}, 5);
}

TEST(AdamW, StepsTooSmallForBf16AddUp) {
  Lone lone({2}, {1, 1}, "bf16");
  for (int step = 1; step <= 1000; ++step) {
    lone.SetGradient({-1, 1});
    ASSERT_OK(lone.optimizer.Step(lone.context,
                                  {.learning_rate = 1e-4, .weight_decay = 0}));
    if (step == 1) {
      EXPECT_THAT(lone.parameter->ToFloats(), Each(1));
    }
  }
  EXPECT_THAT(lone.parameter->ToFloats(),
              ElementsAre(FloatNear(1.1, 0.004), FloatNear(0.9, 0.002)));
}

TEST(AdamW, MomentsOfAnIdleExpertReachZero) {
  Lone lone({1}, {1});
  lone.SetGradient({1});
  for (int step = 0; step < 1000; ++step) {
    ASSERT_OK(lone.optimizer.Step(lone.context, {.beta2 = 0.9}));
  }
  EXPECT_THAT(lone.Kept(AdamWState::kFirstMoment), Each(0));
  EXPECT_THAT(lone.Kept(AdamWState::kSecondMoment), Each(0));
}

TEST(AdamW, GoesOnFromWeightsThatSomebodyElseWrote) {
  Lone lone({1}, {1}, "bf16");
  ASSERT_OK(lone.optimizer.Step(lone.context, {}));
  ASSERT_OK(lone.parameter->Assign(lone.context, std::array{5.0F}));
  ASSERT_OK(lone.optimizer.Step(lone.context, {.weight_decay = 0}));
  EXPECT_THAT(lone.parameter->ToFloats(), Each(5));
}

TEST(AdamW, RefusesBadOptionsByName) {
  EXPECT_REFUSED(AdamWOptions{.learning_rate = -1}.Check(),
                 "learning_rate is -1");
  EXPECT_REFUSED(AdamWOptions{.beta2 = 1}.Check(), "beta2 is 1");
  EXPECT_REFUSED(AdamWOptions{.epsilon = 0}.Check(), "epsilon is 0");
  EXPECT_REFUSED(AdamWOptions{.weight_decay = NAN}.Check(),
                 "weight_decay is nan");
}

TEST(Clipping, SpansSeveralOptimizers) {
  Lone a({1}, {0});
  Lone b({1}, {0});
  a.SetGradient({3});
  b.SetGradient({4});
  const std::array both = {&a.optimizer, &b.optimizer};
  EXPECT_EQ(ClipByGlobalNorm(a.context, both, 10).value(), 5);
  EXPECT_EQ(ClipByGlobalNorm(a.context, both, 1).value(), 5);
  EXPECT_NEAR(ClipByGlobalNorm(a.context, both, 1).value(), 1, 1e-6);
  for (Lone* lone : {&a, &b}) {
    ASSERT_OK(lone->optimizer.Step(lone->context, {.beta1 = 0}));
  }
  EXPECT_THAT(a.Kept(AdamWState::kFirstMoment), Each(FloatNear(0.6, 1e-5)));
  EXPECT_THAT(b.Kept(AdamWState::kFirstMoment), Each(FloatNear(0.8, 1e-5)));
  a.SetGradient({3});
  EXPECT_EQ(*a.optimizer.SquaredGradientNorm(a.context), 9);
}

TEST(Clipping, ShowsInTheGradientsThatAnotherOptimizerReads) {
  Context context(1);
  Trainer trainer = NewTrainer();
  trainer.GradientOf("experts.down").value()[5] = 8;
  ASSERT_OK(ClipByGlobalNorm(context, std::array{&trainer.optimizer()}, 2));
  EXPECT_NEAR(trainer.GradientOf("experts.down").value()[5], 2, 1e-6);
  EXPECT_NEAR(*trainer.optimizer().SquaredGradientNorm(context), 4, 1e-5);
}

TEST(Step, ThatIsNotFiniteLeavesNoTrace) {
  Context context(2);
  for (const double max_norm : {0, 1}) {
    // The last is finite, but its square would ruin the second moment.
    for (const float bad : {NAN, INFINITY, 1e30F}) {
      const LayerConfig config = TinyConfig("sigmoid_aux_free", "bf16");
      Trainer trainer = NewTrainer(config, {.max_gradient_norm = max_norm});
      Trainer unharmed = NewTrainer(config, {.max_gradient_norm = max_norm});
      TrainUntil(context, trainer, 1);
      ASSERT_OK(Example(99, 99).ForwardAndBackward(context, trainer));
      trainer.GradientOf("experts.down").value()[5] = bad;
      EXPECT_REFUSED(trainer.Step(context),
                     "OUT_OF_RANGE: the step was skipped: the gradient's norm "
                     "is not finite, at experts.down");
      EXPECT_EQ(trainer.progress().steps, 1);

      TrainUntil(context, trainer, 3);
      TrainUntil(context, unharmed, 3);
      for (const ParameterSpec& spec : trainer.layer().parameters().Specs())
        EXPECT_EQ(ValuesOf(trainer, spec.name), ValuesOf(unharmed, spec.name));
    }
  }
}

TEST(Trainer, EachBackendComputesWithTheRoundedMasterWeights) {
  Context context(2);
  for (const std::string& backend : kit::BackendsUnderTest()) {
    for (const std::string weights : {"f32", "bf16", "f16"}) {
      SCOPED_TRACE(backend + ", " + weights);
      LayerConfig config = TinyConfig("softmax_top_k", weights);
      config.backend.type = backend;
      Trainer trainer = NewTrainer(config, {.adamw = {.learning_rate = 0.05}});
      TrainUntil(context, trainer, 3);

      MoELayer fresh = MoELayer::Create(config).value();
      for (const AdamWState& state : trainer.optimizer().states()) {
        Parameter* copy =
            fresh.parameters().Find(state.parameter().spec().name).value();
        EXPECT_NE(copy->ToFloats(), state.parameter().ToFloats());
        ASSERT_OK(copy->Assign(context, PreciseWeights(state)));
      }
      Example a(9, 1);
      Example b(9, 1);
      ASSERT_OK(trainer.layer().Forward(context, a.batch(), a.View(a.y)));
      ASSERT_OK(fresh.Forward(context, b.batch(), b.View(b.y)));
      EXPECT_EQ(a.y, b.y);
    }
  }
}

TEST(Trainer, EachBackendStepsFromTheWeightsThatItHolds) {
  Context context(2);
  for (const std::string& backend : kit::BackendsUnderTest()) {
    LayerConfig config = TinyConfig();
    config.backend.type = backend;
    config.d_model = 70;  // More rows than are written at once.
    Trainer trainer = NewTrainer(
        config, {.adamw = {.learning_rate = 1, .weight_decay = 0.5}});
    for (const NamedGradient& named : trainer.NamedGradients()) {
      std::vector<float> halves = named.parameter->ToFloats();
      for (float& value : halves) value /= 2;
      ASSERT_OK(trainer.Step(context));
      EXPECT_EQ(named.parameter->ToFloats(), halves)
          << backend << ", " << named.name;
    }
  }
}

TEST(Trainer, PassesAddUpUntilTheStep) {
  Context context(1);
  Trainer trainer = NewTrainer();
  Example example(8, 1);
  ASSERT_OK(example.ForwardAndBackward(context, trainer));
  const std::span<float> gradient = trainer.GradientOf("router.weight").value();
  std::vector<float> twice;
  for (const float value : gradient) twice.push_back(2 * value);
  ASSERT_OK(example.ForwardAndBackward(context, trainer));
  EXPECT_THAT(gradient, Pointwise(FloatNear(1e-5), twice));
  ASSERT_OK(trainer.Step(context));
  EXPECT_THAT(trainer.GradientOf("router.weight").value(), Each(0));
  EXPECT_REFUSED(trainer.Backward(context, example.View(example.grad_y), {}),
                 "weights have changed");
}

TEST(Freezing, FrozenParametersHaveNoGradientAndStay) {
  Context context(1);
  Trainer trainer =
      NewTrainer(TinyConfig(), {}, {"experts", "shared_experts.down"});
  std::vector<std::string_view> names;
  for (const NamedGradient& named : trainer.NamedGradients()) {
    names.push_back(named.name);
    EXPECT_EQ(std::ssize(named.gradient), named.parameter->spec().size());
  }
  EXPECT_THAT(names, ElementsAre("router.weight", "shared_experts.gate_up"));
  EXPECT_TRUE(trainer.GradientOf("experts.down").value().empty());
  EXPECT_TRUE(trainer.GradientOf("router.selection_bias").value().empty());

  const std::vector<float> before = ValuesOf(trainer, "experts.down");
  TrainUntil(context, trainer, 2);
  EXPECT_EQ(ValuesOf(trainer, "experts.down"), before);

  ASSERT_OK(trainer.SetFrozen({"shared_experts"}));
  TrainUntil(context, trainer, 3);
  EXPECT_NE(ValuesOf(trainer, "experts.down"), before);
  std::vector<int64_t> steps;
  for (const AdamWState& state : trainer.optimizer().states()) {
    steps.push_back(state.steps());
  }
  EXPECT_THAT(steps, ElementsAre(3, 1, 1));
  EXPECT_REFUSED(trainer.SetFrozen({"expert"}), "unknown parameter \"expert\"");
}

TEST(Freezing, AWholeRouterKeepsItsBias) {
  Context context(1);
  Trainer trainer = NewTrainer(TinyConfig(), {}, {"router"});
  const std::vector<float> before = ValuesOf(trainer, "router.selection_bias");
  TrainUntil(context, trainer, 2);
  EXPECT_EQ(ValuesOf(trainer, "router.selection_bias"), before);
  EXPECT_EQ(trainer.load().window().tokens, 0);

  ASSERT_OK(trainer.SetFrozen({"router.weight"}));
  TrainUntil(context, trainer, 3);
  EXPECT_NE(ValuesOf(trainer, "router.selection_bias"), before);
}

TEST(Freezing, QuantisedWeightsMustBeFrozen) {
  const LayerConfig config = TinyConfig("softmax_top_k", "int8");
  EXPECT_REFUSED(Trainer::Create(MoELayer::Create(config).value()),
                 "cannot train experts.gate_up, whose weights are int8");
  Context context(1);
  Trainer trainer = NewTrainer(config, {.adamw = {.weight_decay = 0}},
                               {"experts", "shared_experts"});
  const std::vector<float> before = ValuesOf(trainer, "router.weight");
  TrainUntil(context, trainer, 1);
  EXPECT_NE(ValuesOf(trainer, "router.weight"), before);
}

TEST(AdamW, RefusesMomentsLargerThanMemoryBeforeItAllocates) {
  ParameterSet parameters;
  parameters.AddHost({.name = "huge", .shape = {1 << 20, 1 << 16, 1 << 10}});
  Context context(1);
  EXPECT_REFUSED(AdamW::Create(parameters).value().Step(context, {}),
                 "out of memory: the optimizer needs 562.9 TB");
}

}  // namespace
}  // namespace moe

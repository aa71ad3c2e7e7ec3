// Training on a GPU follows training on the host, and its files are the same.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "moe/training/checkpoint.h"
#include "moe/training/trainer.h"
#include "tests/kit/matchers.h"
#include "tests/kit/trial.h"

namespace moe::kit {
namespace {

constexpr int64_t kTokens = 90;
constexpr int64_t kWidth = 21;
constexpr std::string_view kLayer = R"({"d_model": 21,
    "router": {"type": "sigmoid_aux_free", "top_k": 2, "linear_bias": true},
    "experts": {"count": 4, "hidden": 16, "bias": true},
    "shared_experts": {"count": 1}})";

Trainer NewTrainer(const char* backend, const std::string& format) {
  LayerConfig config = ConfigWith(kLayer, "{}").value();
  config.backend.type = backend;
  config.experts.weights = Format::FromName(format).value();
  // A large epsilon keeps rounding errors in small gradients from growing.
  return Trainer::Create(RandomLayer(config).value(),
                         {.adamw = {.learning_rate = 0.01, .epsilon = 1e-3},
                          .max_gradient_norm = 1,
                          .auxiliary = {0.01, 0.01, 0.01}})
      .value();
}

// Returns the last gradient's norm.
double Train(Trainer& trainer, int steps) {
  Context context(2);
  double norm = 0;
  for (int step = 0; step < steps; ++step) {
    const Sample sample =
        Sample::Random(kTokens, kWidth, trainer.progress().steps);
    std::vector<float> y(sample.x.size());
    EXPECT_OK(
        trainer.Forward(context, sample.View(), {y.data(), kTokens, kWidth}));
    EXPECT_OK(
        trainer.Backward(context, {sample.grad_y.data(), kTokens, kWidth}, {}));
    norm = trainer.Step(context).value().gradient_norm.value_or(0);
  }
  return norm;
}

void ExpectSameWeights(const Trainer& got, const Trainer& expected,
                       double tolerance) {
  const ParameterSet& parameters = got.layer().parameters();
  for (int64_t i = 0; i < parameters.size(); ++i) {
    EXPECT_OK(Compare(parameters[i].spec().name, parameters[i].ToFloats(),
                      expected.layer().parameters()[i].ToFloats(), tolerance));
  }
}

TEST(Training, FollowsTheHostForTenSteps) {
  Trainer device = NewTrainer("cuda", "f32");
  Trainer host = NewTrainer("eigen", "f32");
  const double norm = Train(host, 10);
  EXPECT_NEAR(Train(device, 10), norm, 1e-4 * norm);
  ExpectSameWeights(device, host, 1e-4);
  EXPECT_EQ(device.load().lifetime(), host.load().lifetime());
}

TEST(Training, AdamWMatchesTheHostOnTheSameGradients) {
  for (const char* format : {"f32", "bf16", "f16"}) {
    Trainer device = NewTrainer("cuda", format);
    Trainer host = NewTrainer("eigen", format);
    Context context(1);
    for (int step = 0; step < 3; ++step) {
      for (Trainer* trainer : {&device, &host}) {
        for (const NamedGradient& named : trainer->NamedGradients()) {
          std::ranges::copy(NormalValues(std::ssize(named.gradient), step),
                            named.gradient.begin());
        }
        EXPECT_OK(trainer->Step(context).status());
      }
    }
    for (size_t i = 0; i < host.optimizer().states().size(); ++i) {
      for (const auto array :
           {AdamWState::kFirstMoment, AdamWState::kSecondMoment,
            AdamWState::kMasterWeights}) {
        EXPECT_OK(Compare(format, device.optimizer().states()[i].values(array),
                          host.optimizer().states()[i].values(array), 1e-6));
      }
    }
    // A master weight that differs in its last bit may round the other way.
    ExpectSameWeights(device, host,
                      std::string_view(format) == "f32" ? 1e-6 : 0x1p-8);
  }
}

TEST(Training, SkipsAStepWhoseGradientIsNotFinite) {
  Trainer trainer = NewTrainer("cuda", "bf16");
  Trainer unharmed = NewTrainer("cuda", "bf16");
  Train(trainer, 1);
  Context context(1);
  trainer.GradientOf("experts.down").value().back() = NAN;
  EXPECT_REFUSED(trainer.Step(context, {}), "not finite, at experts.down");
  EXPECT_EQ(Train(trainer, 1), Train(unharmed, 2));
  ExpectSameWeights(trainer, unharmed, 0);
}

TEST(Training, ResumesWithTheSameBitsAndOpensOnTheHost) {
  const std::filesystem::path path =
      std::filesystem::path(::testing::TempDir()) / "on_gpu.safetensors";
  for (const char* format : {"f32", "bf16"}) {
    Context context(2);
    Trainer original = NewTrainer("cuda", format);
    Train(original, 2);
    ASSERT_OK(SaveCheckpoint(context, original, path));
    ExpectSameWeights(LoadCheckpoint(context, path).value(), original, 0);
    Trainer resumed = LoadCheckpoint(context, path, {.type = "cuda"}).value();
    EXPECT_EQ(Train(resumed, 2), Train(original, 2));
    ExpectSameWeights(resumed, original, 0);
    std::filesystem::remove(path);
  }
}

}  // namespace
}  // namespace moe::kit

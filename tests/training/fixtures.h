// Small trainers and seeded batches, for the tests of training.

#ifndef TESTS_TRAINING_FIXTURES_H_
#define TESTS_TRAINING_FIXTURES_H_

#include <cstdint>
#include <fstream>
#include <iterator>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "moe/base/status.h"
#include "moe/training/trainer.h"
#include "tests/kit/matchers.h"
#include "tests/kit/trial.h"

namespace moe {

inline constexpr int64_t kWidth = 24;
inline constexpr int64_t kExperts = 4;

inline LayerConfig TinyConfig(std::string_view router = "sigmoid_aux_free",
                              std::string_view weights = "f32") {
  LayerConfig config;
  config.d_model = kWidth;
  config.router.type = router;
  config.router.top_k = 2;
  config.experts.count = kExperts;
  config.experts.hidden = 37;  // Odd, so that rows of bf16 are padded.
  config.experts.weights = Format::FromName(weights).value();
  config.shared_experts.count = 1;
  return config;
}

inline Trainer NewTrainer(const LayerConfig& config = TinyConfig(),
                          const TrainerOptions& options = {},
                          std::vector<std::string> frozen = {}) {
  return Trainer::Create(MoELayer::Create(config).value(), options,
                         std::move(frozen))
      .value();
}

// A seeded input and gradient, with room for the results.
struct Example {
  Example(int64_t tokens, uint64_t seed)
      : x(kit::NormalValues(tokens * kWidth, seed)),
        grad_y(kit::NormalValues(tokens * kWidth, ~seed)),
        y(x.size()),
        grad_x(x.size()) {
    for (int32_t t = 0; t < tokens; ++t) ids.push_back(t * 7 + 1);
  }

  static Tensor View(std::vector<float>& values) {
    return {values.data(), std::ssize(values) / kWidth, kWidth};
  }
  Batch batch() { return {.x = View(x), .mask = mask, .token_ids = ids}; }

  absl::Status ForwardAndBackward(Context& context, Trainer& trainer) {
    MOE_RETURN_IF_ERROR(trainer.Forward(context, batch(), View(y)));
    return trainer.Backward(context, View(grad_y), View(grad_x));
  }

  std::vector<float> x, grad_y, y, grad_x;
  std::vector<int32_t> ids;
  std::vector<uint8_t> mask;
};

// The data of a step depend on its number alone.
inline void TrainUntil(Context& context, Trainer& trainer, int64_t last_step) {
  while (trainer.progress().steps < last_step) {
    ASSERT_OK(Example(40, trainer.progress().steps)
                  .ForwardAndBackward(context, trainer));
    ASSERT_OK(trainer.Step(context));
  }
}

inline std::vector<float> ValuesOf(const Trainer& trainer,
                                   std::string_view name) {
  return trainer.layer().parameters().Find(name).value()->ToFloats();
}

inline std::string TempPath(std::string_view name) {
  return absl::StrCat(testing::TempDir(), "/", name);
}

inline std::string Contents(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

}  // namespace moe

#endif  // TESTS_TRAINING_FIXTURES_H_

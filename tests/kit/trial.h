// Runs a layer forward and backward on a batch that owns its memory, and
// compares the results. Outputs, gradients and scratch memory start as NaN, so
// that anything left unwritten shows.

#ifndef TESTS_KIT_TRIAL_H_
#define TESTS_KIT_TRIAL_H_

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "moe/base/tensor.h"
#include "moe/config/config.h"
#include "moe/layer/layer.h"
#include "moe/routing/batch.h"
#include "moe/routing/routing.h"

namespace moe::kit {

struct Sample {
  // Normal values, and token ids below kVocabulary.
  static Sample Random(int64_t tokens, int64_t width, uint64_t seed = 0);
  // The same with noise, and with some of the layer's experts not resident.
  static Sample For(const MoELayer& layer, Mode mode, int64_t tokens,
                    uint64_t seed = 0);
  static constexpr int32_t kVocabulary = 32;

  int64_t tokens() const { return std::ssize(x) / width; }
  std::span<float> Row(int64_t token) {
    return std::span(x).subspan(token * width, width);
  }
  // The given tokens alone, as one sequence with no mask and no replay.
  Sample Pick(std::span<const int64_t> picked) const;
  // Sets `type`, and rounds the values to it.
  void RoundToBFloat16();
  // In f32, whatever `type` says, and without the replay.
  Batch View() const;

  int64_t width = 0;
  std::vector<float> x;
  std::vector<float> grad_y;
  std::vector<int32_t> token_ids;
  std::vector<uint8_t> mask;
  // Of the input, the output and their gradients, as the layer sees them.
  DType type = DType::kF32;
  Mode mode = Mode::kInference;
  uint64_t random_counter = 0;
  int64_t top_k = 0;
  std::optional<OwnedRouting> replay;
  std::vector<int64_t> sequence_offsets;
  std::vector<float> router_state;
  std::vector<uint8_t> resident;
};

struct Outcome {
  // The given tokens' rows, with all the parameters' gradients.
  Outcome Pick(std::span<const int64_t> picked) const;

  int64_t width = 0;
  std::vector<float> y;
  OwnedRouting routing;
  OwnedRouting choices;  // Before any were dropped.
  std::vector<float> grad_x;
  std::map<std::string, std::vector<float>> gradients;
  double router_loss = 0;  // The gradients include its own.
  std::vector<int64_t> observed;
  std::vector<float> router_state;  // After the pass.
};

// A seeded layer whose biases and scales are random too, not 0 and 1.
absl::StatusOr<MoELayer> RandomLayer(const LayerConfig& config);

// `base` with the members of `changes`, section by section. Both are JSON.
absl::StatusOr<LayerConfig> ConfigWith(std::string_view base,
                                       std::string_view changes);

absl::Status SetParameter(MoELayer& layer, std::string_view name,
                          const std::vector<float>& values);

std::vector<float> NormalValues(int64_t count, uint64_t seed);

// A context whose scratch memory is full of NaN.
Context PoisonedContext(int threads);

absl::StatusOr<Outcome> RunBothPasses(const MoELayer& layer,
                                      const Sample& sample, int threads = 1);

// How much of two outcomes to compare. Each includes those before it.
enum class Upto : uint8_t { kOutput, kInputGradient, kAllGradients };

// `tolerance` is relative to the largest value; 0 asks for equal values. NaN
// equals nothing. The error names the first difference.
absl::Status Compare(const Outcome& got, const Outcome& expected,
                     double tolerance = 0, Upto upto = Upto::kAllGradients);
absl::Status Compare(std::string_view name, std::span<const float> got,
                     std::span<const float> expected, double tolerance = 0);

// Compares <gradient, d> with a finite difference along a random direction d.
// `loss_at(d, step)` is the loss with step * d added to the values. The error
// allowed is `tolerance` times the gradient's norm, plus `slack`.
struct SlopeCheck {
  using Loss = absl::FunctionRef<double(std::span<const float>, double)>;

  absl::Status Run(std::string_view name, std::span<const float> gradient,
                   Loss loss_at) const;

  double step;
  double tolerance;
  double slack;
};

}  // namespace moe::kit

#endif  // TESTS_KIT_TRIAL_H_

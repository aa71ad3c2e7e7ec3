// Batches of bf16 in the GPU's memory, as PyTorch gives them. They take the
// router's product on tensor cores, and sums in the caller's own tensors.

#include <cstdint>
#include <string>
#include <vector>

#include "moe/simd/rows.h"
#include "tests/cuda/device_values.h"
#include "tests/kit/matchers.h"
#include "tests/kit/trial.h"

namespace moe::kit {
namespace {

constexpr int64_t kTokens = 530;

MoELayer NewLayer(const std::string& changes, const char* backend) {
  LayerConfig config = ConfigWith(R"({"d_model": 24, "router": {"top_k": 2},
      "experts": {"count": 3, "hidden": 16, "weights": "bf16"}})",
                                  changes)
                           .value();
  config.backend.type = backend;
  return RandomLayer(config).value();
}

std::vector<BFloat16> Narrow(const std::vector<float>& values) {
  std::vector<BFloat16> narrow(values.size());
  ConvertRow(DType::kF32, values.data(), DType::kBF16, narrow.data(),
             std::ssize(values));
  return narrow;
}

std::vector<float> Widen(const DeviceValues<BFloat16>& values) {
  std::vector<float> wide(values.span().size());
  ConvertRow(DType::kBF16, values.Get().data(), DType::kF32, wide.data(),
             std::ssize(wide));
  return wide;
}

// `tolerance` is for the parameters' gradients.
void ExpectAsOnTheHost(const std::string& changes, double tolerance) {
  SCOPED_TRACE(changes);
  const MoELayer layer = NewLayer(changes, "cuda");
  const int64_t width = layer.config().d_model;
  Sample sample = Sample::Random(kTokens, width);
  sample.RoundToBFloat16();
  const DeviceValues<BFloat16> x(Narrow(sample.x));
  const DeviceValues<BFloat16> grad_y(Narrow(sample.grad_y));
  // What they hold must not count.
  const DeviceValues<BFloat16> y(Narrow(sample.x));
  const DeviceValues<BFloat16> grad_x(Narrow(sample.x));
  Context context(1);
  Cache cache;
  Gradients gradients(layer.parameters());
  ASSERT_OK(
      layer.Forward(context, {.x = x.Rows(width)}, y.Rows(width), &cache));
  ASSERT_OK(layer.Backward(context, cache, grad_y.Rows(width),
                           grad_x.Rows(width), gradients));
  const Outcome expected =
      RunBothPasses(NewLayer(changes, "highway"), sample).value();
  constexpr double kBFloat16 = 0.03;
  EXPECT_OK(Compare("y", Widen(y), expected.y, kBFloat16));
  EXPECT_OK(Compare("grad_x", Widen(grad_x), expected.grad_x, kBFloat16));
  for (const auto& [name, values] : expected.gradients) {
    EXPECT_OK(Compare(name, gradients.Of(**layer.parameters().Find(name)),
                      values, tolerance));
  }
}

TEST(Tour, OfALargeBatch) {
  ExpectAsOnTheHost(R"({"experts": {"bias": true}})", 0.03);
}

TEST(LargeBatch, FollowsTheHostWithEachOption) {
  for (
      const char* changes :
      {R"({"experts": {"type": "mlp", "activation": "gelu_tanh"}})",
       R"({"d_model": 21, "experts": {"hidden": 12}})",
       R"({"experts": {"count": 19, "weights": "mxfp4", "bias": true}})",
       R"({"router": {"linear_bias": true, "input_norm": true}})",
       R"({"router": {"linear_bias": true}, "shared_experts": {"gated": true, "count": 1}})"}) {
    ExpectAsOnTheHost(changes, 0.03);
  }
}

// Its gradient depends on all that the router computes.
TEST(LargeBatch, KeepsAllTheBitsOfAnF32Router) {
  ExpectAsOnTheHost(
      R"({"router": {"top_k": 3}, "experts": {"weights": "f32"}})", 1e-4);
}

}  // namespace
}  // namespace moe::kit

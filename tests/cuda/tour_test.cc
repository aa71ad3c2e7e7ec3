// A short way through every kernel and every GEMM, for compute-sanitizer. Also
// the steps that only the Python package and the benchmark use.

#include <cstdint>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "moe/device/kernels.h"
#include "moe/training/trainer.h"
#include "tests/cuda/device_values.h"
#include "tests/kit/matchers.h"
#include "tests/kit/trial.h"
#include "tests/layer/reference.h"

namespace moe::kit {
namespace {

constexpr int64_t kWidth = 40;

MoELayer NewLayer(const std::string& format, const char* changes = "{}") {
  const std::string config = absl::StrCat(
      R"({"d_model": 40, "router": {"top_k": 2}, "backend": {"type": "cuda"},
          "experts": {"count": 4, "hidden": 16, "weights": ")",
      format, R"("}})");
  return RandomLayer(ConfigWith(config, changes).value()).value();
}

// Few tokens take the direct product, and more take the GEMMs.
void ExpectRightBothWays(const MoELayer& layer) {
  for (const int64_t tokens : {3, 70}) {
    EXPECT_OK(MatchesReference(layer, Sample::Random(tokens, kWidth)))
        << tokens << " tokens, " << layer.config().experts.weights.name();
  }
}

TEST(Tour, OfTheFormats) {
  for (const std::string& format : DistinctFormats())
    ExpectRightBothWays(NewLayer(format));
}

TEST(Tour, OfTheOptions) {
  const MoELayer layer = NewLayer("f32", R"({
      "router": {"type": "node_limited", "node_groups": 2, "max_nodes_per_token": 1,
                 "logit_cap": 2, "input_norm": true, "expert_scale": true},
      "experts": {"identity_count": 2, "weigh_input": true, "latent": 13,
                  "bias": true, "output_bias": true, "lora_rank": 3},
      "shared_experts": {"count": 1, "gated": true}})");
  ExpectRightBothWays(layer);
  // The sort has several chunks.
  EXPECT_OK(MatchesReference(NewLayer("bf16"), Sample::Random(1100, kWidth)));
}

TEST(Tour, OfTraining) {
  for (const char* format : {"f32", "bf16", "f16"}) {
    Trainer trainer =
        Trainer::Create(NewLayer(format), {.max_gradient_norm = 1}).value();
    const Parameter& down = **trainer.layer().parameters().Find("experts.down");
    const std::vector<float> before = down.ToFloats();
    const Sample sample = Sample::Random(70, kWidth);
    std::vector<float> y(sample.x.size());
    Context context(1);
    // The second pass adds to the gradients.
    for (int pass = 0; pass < 2; ++pass) {
      EXPECT_OK(
          trainer.Forward(context, sample.View(), {y.data(), 70, kWidth}));
      EXPECT_OK(
          trainer.Backward(context, {sample.grad_y.data(), 70, kWidth}, {}));
    }
    EXPECT_OK(trainer.Step(context).status());
    EXPECT_NE(down.ToFloats(), before) << format;
  }
}

TEST(Tour, OfTheLoad) {
  const MoELayer layer = NewLayer("f32");
  std::vector<int32_t> ids(6000);
  for (int i = 0; i < 6000; ++i) ids[i] = i % 6 - 1;
  const DeviceValues<int32_t> device_ids(ids);
  const DeviceValues<int64_t> counts(std::vector<int64_t>{0, 1, 2, 3, 4});
  Context host(1);
  Context& context = host.On(layer.device());
  KernelsOf(context)->CountLoad(context, device_ids.span(), 3000,
                                counts.span().first(4), &counts.span()[4]);
  EXPECT_EQ(counts.Get(), (std::vector<int64_t>{1000, 1001, 1002, 1003, 3004}));
}

}  // namespace
}  // namespace moe::kit

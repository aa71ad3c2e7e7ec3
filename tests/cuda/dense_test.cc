// A dense layer on the GPU's tensors, against the same layer on the host.

#include <cstdint>
#include <string>
#include <vector>

#include "moe/dense/dense_layer.h"
#include "tests/cuda/device_values.h"
#include "tests/kit/matchers.h"
#include "tests/kit/trial.h"

namespace moe::kit {
namespace {

constexpr int64_t kInputs = 70;
constexpr int64_t kOutputs = 21;

DenseLayer Seeded(const char* backend, const std::string& format) {
  DenseLayer layer =
      DenseLayer::Create({.inputs = kInputs,
                          .outputs = kOutputs,
                          .weights = Format::FromName(format).value(),
                          .bias = true,
                          .backend = {.type = backend}})
          .value();
  Context context(1);
  EXPECT_OK(layer.weight().Initialize(context, RandomKey(1)));
  EXPECT_OK(layer.bias()->Assign(context, NormalValues(kOutputs, 2)));
  return layer;
}

// The formats include one that has only a decode.
TEST(Dense, FollowsTheHostInEveryFormat) {
  for (const std::string& format : Format::Names()) {
    DenseLayer host = Seeded("eigen", format);
    DenseLayer gpu = Seeded("cuda", format);
    EXPECT_EQ(gpu.weight().ToFloats(), host.weight().ToFloats()) << format;
    const double tolerance = format == "f32" ? 1e-5 : 2e-2;
    for (const int64_t tokens : {3, 40}) {
      const std::vector<float> x = NormalValues(tokens * kInputs, 3);
      const std::vector<float> grad_y = NormalValues(tokens * kOutputs, 4);
      std::vector<float> y(grad_y.size());
      std::vector<float> grad_x(x.size());
      Context context(1);
      Gradients expected(host.parameters());
      ASSERT_OK(host.Forward(context, {x.data(), tokens, kInputs},
                             {y.data(), tokens, kOutputs}));
      ASSERT_OK(host.Backward(context, {x.data(), tokens, kInputs},
                              {grad_y.data(), tokens, kOutputs},
                              {grad_x.data(), tokens, kInputs}, expected));

      const DeviceValues<float> gpu_x(x);
      const DeviceValues<float> gpu_grad_y(grad_y);
      const DeviceValues<float> gpu_y(y.size());
      const DeviceValues<float> gpu_grad_x(x.size());
      Gradients got(gpu.parameters());
      ASSERT_OK(
          gpu.Forward(context, gpu_x.Rows(kInputs), gpu_y.Rows(kOutputs)));
      ASSERT_OK(gpu.Backward(context, gpu_x.Rows(kInputs),
                             gpu_grad_y.Rows(kOutputs),
                             gpu_grad_x.Rows(kInputs), got));
      EXPECT_OK(Compare(format + " y", gpu_y.Get(), y, tolerance));
      EXPECT_OK(
          Compare(format + " grad_x", gpu_grad_x.Get(), grad_x, tolerance));
      for (const int64_t i : {0, 1}) {
        EXPECT_OK(Compare(format + " gradient", got.Of(gpu.parameters()[i]),
                          expected.Of(host.parameters()[i]), tolerance));
      }
      EXPECT_REFUSED(gpu.Forward(context, {x.data(), tokens, kInputs},
                                 gpu_y.Rows(kOutputs)),
                     "not in the memory of the layer's device");
    }
  }
}

}  // namespace
}  // namespace moe::kit

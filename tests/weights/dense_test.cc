// The dense layer, and the addend of Project, against plain sums.

#include <cmath>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "moe/dense/dense_layer.h"
#include "tests/kit/backends.h"
#include "tests/kit/matchers.h"
#include "tests/kit/trial.h"

namespace moe::kit {
namespace {

constexpr int64_t kInputs = 531;
constexpr int64_t kTokens = 9;

DenseLayer Seeded(const std::string& backend, const char* format,
                  int64_t outputs) {
  DenseLayer layer = DenseLayer::Create({kInputs,
                                         outputs,
                                         Format::FromName(format).value(),
                                         /*bias=*/true,
                                         {.type = backend}})
                         .value();
  Context context(1);
  EXPECT_OK(layer.weight().Initialize(context, RandomKey(outputs)));
  EXPECT_OK(layer.bias()->Assign(context, NormalValues(outputs, 1)));
  return layer;
}

// result[i][j] = the sum over k of a(i, k) * b(j, k)
template <typename A, typename B>
std::vector<float> Sums(int64_t rows, int64_t cols, int64_t depth, A a, B b) {
  std::vector<float> result(rows * cols);
  for (int64_t i = 0; i < rows * cols; ++i) {
    double sum = 0;
    for (int64_t k = 0; k < depth; ++k)
      sum += double{a(i / cols, k)} * b(i % cols, k);
    result[i] = static_cast<float>(sum);
  }
  return result;
}

auto RowsOf(const std::vector<float>& values, int64_t cols) {
  return [&values, cols](int64_t row, int64_t col) {
    return values[row * cols + col];
  };
}
auto ColumnsOf(const std::vector<float>& values, int64_t cols) {
  return [&values, cols](int64_t col, int64_t row) {
    return values[row * cols + col];
  };
}

TEST(Dense, MatchesPlainSumsInBothPasses) {
  constexpr int64_t kOutputs = 77;
  const std::vector<float> x = NormalValues(kTokens * kInputs, 2);
  const std::vector<float> grad_y = NormalValues(kTokens * kOutputs, 3);
  for (const std::string& backend : BackendsUnderTest()) {
    for (const char* format : {"f32", "bf16", "int8", "int4", "mxfp4", "fp8"}) {
      SCOPED_TRACE(backend + " " + format);
      DenseLayer layer = Seeded(backend, format, kOutputs);
      const double tolerance = std::string(format) == "f32" ? 1e-5 : 2e-2;
      const std::vector<float> w = layer.weight().ToFloats();
      const std::vector<float> bias = layer.bias()->ToFloats();
      std::vector<float> expected = Sums(
          kTokens, kOutputs, kInputs, RowsOf(x, kInputs), RowsOf(w, kInputs));
      for (int64_t i = 0; i < kTokens * kOutputs; ++i)
        expected[i] += bias[i % kOutputs];

      Context context = PoisonedContext(2);
      std::vector<float> y(kTokens * kOutputs, NAN);
      ASSERT_OK(layer.Forward(context, {x.data(), kTokens, kInputs},
                              {y.data(), kTokens, kOutputs}));
      EXPECT_OK(Compare("y", y, expected, tolerance));

      Gradients gradients(layer.parameters());
      std::vector<float> grad_x(x.size(), NAN);
      ASSERT_OK(layer.Backward(context, {x.data(), kTokens, kInputs},
                               {grad_y.data(), kTokens, kOutputs},
                               {grad_x.data(), kTokens, kInputs}, gradients));
      EXPECT_OK(Compare("grad_x", grad_x,
                        Sums(kTokens, kInputs, kOutputs,
                             RowsOf(grad_y, kOutputs), ColumnsOf(w, kInputs)),
                        tolerance));
      EXPECT_OK(
          Compare("weight", gradients.Of(layer.weight()),
                  Sums(kOutputs, kInputs, kTokens, ColumnsOf(grad_y, kOutputs),
                       ColumnsOf(x, kInputs)),
                  tolerance));
      EXPECT_OK(Compare("bias", gradients.Of(*layer.bias()),
                        Sums(kOutputs, 1, kTokens, ColumnsOf(grad_y, kOutputs),
                             [](int64_t, int64_t) { return 1; }),
                        1e-5));
    }
  }
}

TEST(Dense, LayersThatShareAnInputGiveTheirOwnBits) {
  const std::vector<float> values = NormalValues(kTokens * kInputs, 2);
  const ConstTensor x(values.data(), kTokens, kInputs);
  const DenseLayer layers[] = {
      Seeded("highway", "int8", 130), Seeded("highway", "f32", 3),
      Seeded("highway", "mxfp4", 64), Seeded("highway", "int8", 17)};
  Context context = PoisonedContext(2);
  std::vector<std::vector<float>> together;
  std::vector<DenseLayer::Output> outputs;
  for (const DenseLayer& layer : layers) {
    const int64_t width = layer.config().outputs;
    outputs.push_back(
        {layer,
         {together.emplace_back(kTokens * width).data(), kTokens, width}});
  }
  ASSERT_OK(DenseLayer::Forward(context, x, outputs));
  for (size_t i = 0; i < together.size(); ++i) {
    std::vector<float> alone(together[i].size());
    ASSERT_OK(layers[i].Forward(context, x,
                                {alone.data(), kTokens, outputs[i].y.cols}));
    EXPECT_EQ(together[i], alone);
  }
}

TEST(Dense, RefusesWhatCannotWork) {
  EXPECT_REFUSED(DenseLayer::Create({.inputs = 4}), "outputs is 0");
  Context context(1);
  std::vector<float> x(kInputs), y(kInputs);
  const ConstTensor input(x.data(), 1, kInputs);
  EXPECT_REFUSED(DenseLayer::Create({kInputs, 3})
                     ->Forward(context, input, {y.data(), 1, 3}),
                 "weight has no values");
  const DenseLayer layer = Seeded("highway", "f32", 3);
  EXPECT_REFUSED(layer.Forward(context, input, {y.data(), 1, 4}),
                 "the output is [1, 4], but must be [1, 3]");
  EXPECT_REFUSED(layer.Forward(context, input, {&x[5], 1, 3}), "overlaps");
  const DenseLayer other = Seeded("eigen", "f32", 3);
  const DenseLayer::Output both[] = {{layer, {y.data(), 1, 3}},
                                     {other, {&y[3], 1, 3}}};
  EXPECT_REFUSED(DenseLayer::Forward(context, input, both), "another backend");
}

// As an adapter would: activation(A x + B x), with B x kept by its own Project.
TEST(Addend, EntersBeforeTheActivation) {
  constexpr int64_t kHidden = 45;
  const std::vector<float> values = NormalValues(kTokens * kInputs, 2);
  const ConstTensor x(values.data(), kTokens, kInputs);
  for (const std::string& name : BackendsUnderTest()) {
    for (const bool gated : {false, true}) {
      const std::unique_ptr<Backend> backend =
          NewBackend({.type = name}).value();
      const ParameterSpec spec = {
          .shape = {1, gated ? 2 * kHidden : kHidden, kInputs}, .gated = gated};
      const std::vector<float> a = NormalValues(spec.size(), 3);
      const std::vector<float> b = NormalValues(spec.size(), 4);
      std::vector<float> sum(a.size());
      for (size_t i = 0; i < a.size(); ++i) sum[i] = a[i] + b[i];

      Context context = PoisonedContext(2);
      const Plan plan = Plan::Dense(kTokens, context.scratch());
      const auto project = [&](const std::vector<float>& weights,
                               ConstTensor addend, Tensor pre) {
        const std::unique_ptr<Parameter> matrix = backend->NewMatrix(spec);
        EXPECT_OK(matrix->Assign(context, weights));
        std::vector<float> hidden(kTokens * kHidden);
        EXPECT_OK(backend->Project(context, plan, x,
                                   {matrix.get(), nullptr, addend},
                                   {Activation::Function::kSilu},
                                   {hidden.data(), kTokens, kHidden}, pre));
        return hidden;
      };
      const Tensor addend = context.scratch().AllocateTensor(
          DType::kF32, kTokens, backend->PreActivationWidth(spec));
      project(b, {}, addend);
      EXPECT_OK(
          Compare(name, project(a, addend, {}), project(sum, {}, {}), 1e-5));
    }
  }
}

}  // namespace
}  // namespace moe::kit

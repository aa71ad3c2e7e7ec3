// Parameters that borrow the GPU's memory, and products with an addend.

#include <cmath>
#include <cstdint>
#include <list>
#include <string>
#include <utility>
#include <vector>

#include "moe/training/adamw.h"
#include "tests/cuda/device_values.h"
#include "tests/kit/matchers.h"
#include "tests/kit/trial.h"

namespace moe::kit {
namespace {

constexpr int64_t kWidth = 24;

LayerConfig Config(const std::string& format, const char* changes = "{}") {
  LayerConfig config =
      ConfigWith(R"({"d_model": 24, "backend": {"type": "cuda"},
          "router": {"type": "sigmoid_aux_free", "top_k": 2, "expert_scale": true},
          "experts": {"count": 8, "hidden": 16, "bias": true}})",
                 changes)
          .value();
  config.experts.weights = Format::FromName(format).value();
  return config;
}

// A copy of a parameter on the GPU, in f32: transposed, with gaps, and with any
// gates and ups alternating.
struct Scattered {
  explicit Scattered(const Parameter& parameter)
      : memory(2 * parameter.spec().size()) {
    const ParameterSpec& spec = parameter.spec();
    view = {memory.span().data(),
            Scalar::kF32,
            2 * spec.rows() * spec.cols(),
            2,
            2 * spec.rows(),
            spec.name.starts_with("experts.gate_up")};
    const bool is_matrix = spec.shape.size() == 3;
    std::vector<float> values(memory.span().size(), NAN);
    for (int64_t i = 0; const float value : parameter.ToFloats()) {
      const int64_t row = i / spec.cols() % spec.rows();
      const int64_t col = i % spec.cols();
      values[i++ / (spec.rows() * spec.cols()) * view.group_stride +
             (is_matrix ? view.StoredRow(row, spec.rows()) : row) * 2 +
             (is_matrix ? col : view.StoredRow(col, spec.cols())) *
                 view.col_stride] = value;
    }
    memory.Set(values);
  }

  DeviceValues<float> memory;
  ArrayView view;
};

TEST(Tour, OfBorrowingWithAnyStrides) {
  // The second router decides on the host, from its borrowed buffer.
  for (const char* changes :
       {"{}", R"({"router": {"type": "relu", "initial_penalty": 0.5},
                  "experts": {"hidden": 5}})"}) {
    for (const char* format : {"f32", "bf16", "f16", "mxfp4"}) {
      const MoELayer owner = RandomLayer(Config(format, changes)).value();
      MoELayer borrower = MoELayer::CreateEmpty(owner.config()).value();
      std::list<Scattered> lent;
      for (int64_t i = 0; i < owner.parameters().size(); ++i) {
        const Parameter& own = owner.parameters()[i];
        Parameter& parameter = borrower.parameters()[i];
        Context context(1);  // With no scope, a copy does not depend on it.
        ASSERT_OK(parameter.Borrow(context, lent.emplace_back(own).view));
        EXPECT_EQ(parameter.ToFloats(), own.ToFloats()) << own.spec().name;
        EXPECT_EQ(parameter.version(), 0);
      }
      Sample sample = Sample::Random(70, kWidth);
      sample.mode = Mode::kTraining;
      EXPECT_OK(Compare(RunBothPasses(borrower, sample).value(),
                        RunBothPasses(owner, sample).value()))
          << format << changes;
    }
  }
}

TEST(Borrowing, ReadsItsOwnLayoutInPlaceAndNeverWritesThere) {
  MoELayer layer = RandomLayer(Config("f32")).value();
  Parameter& down = **layer.parameters().Find("experts.down");
  const std::vector<float> ones(down.spec().size(), 1);
  const DeviceValues<float> lender(ones.size());
  const ArrayView view = {lender.span().data(), Scalar::kF32, kWidth * 16, 16};
  Context context(1);
  ASSERT_OK(down.Borrow(context, view));
  lender.Set(ones);
  EXPECT_EQ(down.ToFloats(), ones);

  AdamW optimizer = AdamW::Create(layer.parameters()).value();
  ASSERT_OK(optimizer.Step(context, {.learning_rate = 1, .weight_decay = 0.5}));
  EXPECT_THAT(down.ToFloats(), ::testing::Each(0.5F));
  ASSERT_OK(down.Borrow(context, view));
  ASSERT_OK(down.Initialize(context, RandomKey(1)));
  EXPECT_NE(down.ToFloats(), ones);
  EXPECT_EQ(lender.Get(), ones);
}

TEST(Borrowing, InAGraphSeesNewValuesAtEachReplay) {
  const MoELayer first = RandomLayer(Config("bf16")).value();
  LayerConfig other = first.config();
  ++other.seed;
  const MoELayer second = RandomLayer(other).value();
  MoELayer borrower = MoELayer::CreateEmpty(other).value();
  std::list<Scattered> lent;
  for (int64_t i = 0; i < first.parameters().size(); ++i)
    lent.emplace_back(first.parameters()[i]);
  const Sample sample = Sample::Random(5, kWidth);
  const DeviceValues<float> x(sample.x);
  const DeviceValues<float> y(sample.x.size());
  const OwnStream stream;
  Context context(1);
  context.set_stream(stream.handle());
  const Graph graph(stream, [&] {
    const Arena::Scope scope(context.On(borrower.device()).scratch());
    for (int64_t i = 0; const Scattered& values : lent)
      EXPECT_OK(borrower.parameters()[i++].Borrow(context, values.view));
    EXPECT_OK(borrower.Forward(context, {.x = x.Rows(kWidth)}, y.Rows(kWidth)));
  });
  for (int64_t i = 0; const Scattered& values : lent)
    values.memory.Set(Scattered(second.parameters()[i++]).memory.Get());
  graph.Replay();
  EXPECT_EQ(y.Get(), RunBothPasses(second, sample)->y);
}

TEST(Tour, OfAnAddend) {
  constexpr int64_t kOutputs = 10;
  const auto backend = NewBackend({.type = "cuda"}).value();
  Context host(1);
  Context& context = host.On(backend->OpenDevice().value());
  for (const auto& [tokens, gated] :
       {std::pair(3, false), std::pair(3, true), std::pair(70, false),
        std::pair(70, true)}) {
    ParameterSet parameters;
    Parameter& matrix =
        *parameters.Add(backend->NewMatrix({.name = "ones",
                                            .shape = {1, kOutputs, kWidth},
                                            .gated = gated,
                                            .initial_mean = 1}));
    parameters.PlaceOn(context.device());
    ASSERT_OK(matrix.Initialize(host, RandomKey()));
    const DeviceValues<float> x(std::vector<float>(tokens * kWidth, 0.125F));
    std::vector<float> sums = NormalValues(tokens * kOutputs, 1);
    const DeviceValues<float> addend(sums);
    const int64_t width = gated ? kOutputs / 2 : kOutputs;
    const DeviceValues<float> hidden(tokens * width);
    const DeviceValues<float> pre(sums.size());
    ASSERT_OK(backend->Project(
        context, Plan::Dense(tokens, context.scratch()), x.Rows(kWidth),
        {.weight = &matrix, .addend = addend.Rows(kOutputs)}, {},
        hidden.Rows(width), pre.Rows(kOutputs)));
    for (float& sum : sums) sum += 3;
    std::vector<float> expected;
    for (int64_t i = 0; i < std::ssize(sums); ++i) {
      if (i % kOutputs < width)
        expected.push_back(gated ? sums[i] * sums[i + width] : sums[i]);
    }
    EXPECT_OK(Compare("pre", pre.Get(), sums, 1e-6));
    EXPECT_OK(Compare("hidden", hidden.Get(), expected, 1e-6));
  }
}

}  // namespace
}  // namespace moe::kit

// Weights that are borrowed or viewed give what the same weights give packed.

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <list>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "moe/simd/rows.h"
#include "tests/kit/backends.h"
#include "tests/kit/matchers.h"
#include "tests/kit/targets.h"
#include "tests/kit/trial.h"
#include "tests/layer/reference.h"

namespace moe::kit {
namespace {

LayerConfig Config(std::string_view format, int64_t width = 75,
                   int64_t hidden = 41) {
  LayerConfig config =
      LayerConfig::FromText(R"({"d_model": 1, "router": {"top_k": 2},
          "experts": {"count": 3, "hidden": 1, "bias": true}})")
          .value();
  config.d_model = width;
  config.experts.hidden = hidden;
  config.experts.weights = Format::FromName(format).value();
  return config;
}

struct Arrangement {
  Scalar type;
  bool transposed = false;
  bool interleaved = false;
  int64_t spacing = 1;  // Of neighbours in a line.
};

// A layer's parameters in memory of the caller's, at odd strides.
class Lender {
 public:
  MoELayer Lend(const MoELayer& owner, const Arrangement& how) {
    MoELayer layer = MoELayer::CreateEmpty(owner.config()).value();
    Context context(1);
    for (int64_t i = 0; i < owner.parameters().size(); ++i) {
      const Parameter& original = owner.parameters()[i];
      EXPECT_OK(layer.parameters()[i].Borrow(context, Arrange(original, how)));
    }
    return layer;
  }

  std::list<std::vector<std::byte>> memory;

 private:
  ArrayView Arrange(const Parameter& parameter, const Arrangement& how) {
    const ParameterSpec& spec = parameter.spec();
    const bool bias = spec.name == "experts.gate_up_bias";
    const int64_t line =
        (how.transposed ? spec.rows() : spec.cols()) * how.spacing + 3;
    ArrayView view = {
        .type = how.type,
        .group_stride = line * (how.transposed ? spec.cols() : spec.rows()) + 1,
        .row_stride = how.transposed ? how.spacing : line,
        .col_stride = how.transposed ? line : how.spacing,
        .interleaved = how.interleaved && (spec.gated || bias)};
    // Whatever lies between the values is NaN.
    view.data =
        memory
            .emplace_back(spec.groups() * view.group_stride * SizeOf(how.type),
                          std::byte{0xFF})
            .data();
    const std::vector<float> values = parameter.ToFloats();
    for (int64_t i = 0; i < spec.size(); ++i) {
      const int64_t row = i / spec.cols() % spec.rows();
      const int64_t col = i % spec.cols();
      auto* to = const_cast<std::byte*>(
          view.At(i / spec.cols() / spec.rows(),
                  bias ? row : view.StoredRow(row, spec.rows()),
                  bias ? view.StoredRow(col, spec.cols()) : col));
      if (how.type == Scalar::kF16) {
        FloatToHalf(&values[i], reinterpret_cast<uint16_t*>(to), 1);
      } else {
        ConvertRow(DType::kF32, &values[i],
                   how.type == Scalar::kF32 ? DType::kF32 : DType::kBF16, to,
                   1);
      }
    }
    return view;
  }
};

// A layer that is given the values of `source` by writes.
MoELayer Written(const LayerConfig& config, const MoELayer& source) {
  return MoELayer::Create(
             config,
             [&](Context& context, Parameter& parameter) {
               return parameter.Assign(
                   context, (*source.parameters().Find(parameter.spec().name))
                                ->ToFloats());
             })
      .value();
}

absl::Status MatchesPacked(const MoELayer& layer, const Sample& sample) {
  return Compare(RunBothPasses(layer, sample).value(),
                 RunBothPasses(Written(layer.config(), layer), sample).value(),
                 layer.config().experts.weights.name() == "bf16" ? 1e-2 : 1e-5);
}

TEST(Borrowed, MatchesPackedInEveryLayoutOnEveryTarget) {
  OnEachTarget([](std::string_view target) {
    for (const char* format : {"f32", "bf16", "f16"}) {
      const MoELayer owner = RandomLayer(Config(format)).value();
      for (const Scalar type : {Scalar::kF32, Scalar::kBF16, Scalar::kF16}) {
        for (int layout = 0; layout < 4; ++layout) {
          Lender lender;
          const MoELayer layer =
              lender.Lend(owner, {type, layout % 2 == 1, layout / 2 == 1});
          EXPECT_OK(MatchesPacked(layer, Sample::Random(2 + 3 * layout, 75)))
              << target << " " << format << " " << static_cast<int>(type) << " "
              << layout;
        }
      }
    }
  });
}

TEST(Borrowed, HoldsTheValuesThatWereLentOnEveryBackend) {
  for (const std::string& backend : BackendsUnderTest()) {
    for (const char* format : {"f32", "bf16", "int8"}) {
      LayerConfig config = Config("f32");
      const MoELayer floats = RandomLayer(config).value();
      config.backend.type = backend;
      config.experts.weights = Format::FromName(format).value();
      const MoELayer written = Written(config, floats);
      for (const int64_t spacing : {1, 2}) {
        Lender lender;
        const MoELayer lent =
            lender.Lend(floats, {Scalar::kF32, true, true, spacing});
        MoELayer layer = MoELayer::CreateEmpty(config).value();
        Context context(1);
        for (int64_t i = 0; i < layer.parameters().size(); ++i) {
          const ParameterSpec& spec = layer.parameters()[i].spec();
          const std::vector<float> values = lent.parameters()[i].ToFloats();
          ASSERT_OK(layer.parameters()[i].Borrow(
              context, {values.data(), Scalar::kF32, spec.rows() * spec.cols(),
                        spec.cols()}));
          EXPECT_EQ(layer.parameters()[i].ToFloats(),
                    written.parameters()[i].ToFloats())
              << backend << " " << format << " " << spec.name;
        }
      }
    }
  }
}

TEST(Borrowed, CrossesEveryBlockWithTheSameBitsInAnyBatch) {
  for (const char* format : {"f32", "bf16"}) {
    for (const auto& [width, hidden, tokens] :
         {std::tuple(2200, 19, 21), {37, 1100, 9}, {70, 35, 470}}) {
      const MoELayer owner = RandomLayer(Config(format, width, hidden)).value();
      for (const bool transposed : {false, true}) {
        Lender lender;
        const MoELayer layer = lender.Lend(
            owner,
            {owner.config().experts.weights.scalar().value(), transposed});
        const Sample sample = Sample::Random(tokens, width);
        const Outcome all = RunBothPasses(layer, sample, 3).value();
        EXPECT_OK(MatchesPacked(layer, sample));
        EXPECT_OK(Compare(RunBothPasses(layer, sample).value(), all));
        const int64_t one[] = {4};
        EXPECT_OK(Compare(RunBothPasses(layer, sample.Pick(one)).value(),
                          all.Pick(one), 0, Upto::kInputGradient));
      }
    }
  }
}

TEST(Borrowed, IsReadInPlaceUntilItIsWrittenOrReleased) {
  MoELayer layer = RandomLayer(Config("f32")).value();
  Parameter& down = **layer.parameters().Find("experts.down");
  const std::vector<float> original = down.ToFloats();
  const Sample sample = Sample::Random(5, 75);
  const Outcome before = RunBothPasses(layer, sample).value();

  std::vector<float> lent(original.size());
  Context context(1);
  ASSERT_OK(
      down.Borrow(context, {lent.data(), Scalar::kF32, int64_t{75} * 41, 41}));
  lent = original;
  EXPECT_OK(Compare(RunBothPasses(layer, sample).value(), before, 1e-5));

  ASSERT_OK(down.WriteFloats(context, [&](RowRange range, float* rows, int) {
    down.ReadFloats(range, rows);
    return absl::OkStatus();
  }));
  EXPECT_EQ(lent, original);
  lent = {};
  EXPECT_OK(Compare(RunBothPasses(layer, sample).value(), before));

  down.Release();
  EXPECT_REFUSED(RunBothPasses(layer, sample), "experts.down has no values");
  EXPECT_REFUSED(down.Borrow(context, {}), "experts.down was lent no memory");
}

// Each expert's rows, in memory of its own.
std::vector<const void*> CopyRows(const Parameter& parameter,
                                  std::list<std::vector<uint32_t>>& memory) {
  const ParameterSpec& spec = parameter.spec();
  std::vector<const void*> groups;
  for (int64_t group = 0; group < spec.groups(); ++group) {
    uint32_t* words =
        memory.emplace_back(spec.rows() * spec.row_words()).data();
    parameter.ReadEncoded({group, 0, spec.rows()}, words);
    groups.push_back(words);
  }
  return groups;
}

TEST(Viewed, MatchesTheModelInEveryFormatOnEveryBackend) {
  for (const std::string& backend : BackendsUnderTest()) {
    for (const char* format : {"f32", "bf16", "f16", "int8", "int4", "mxfp4",
                               "fp8", "int4_grouped"}) {
      LayerConfig config = Config(format, 600);
      config.backend.type = backend;
      MoELayer layer = RandomLayer(config).value();
      Context context(1);
      std::list<std::vector<uint32_t>> memory;
      for (const char* name : {"experts.gate_up", "experts.down"}) {
        Parameter& matrix = **layer.parameters().Find(name);
        const std::vector<float> values = matrix.ToFloats();
        std::vector<const void*> groups = CopyRows(matrix, memory);
        EXPECT_REFUSED(matrix.ViewRows(context, Storage::Borrow({groups[0]})),
                       "needs 3 addresses");
        ASSERT_OK(matrix.ViewRows(context, Storage::Borrow(std::move(groups))));
        EXPECT_EQ(matrix.ToFloats(), values);
      }
      EXPECT_OK(MatchesReference(layer, Sample::Random(7, 600)))
          << backend << " " << format;
    }
  }
}

}  // namespace
}  // namespace moe::kit

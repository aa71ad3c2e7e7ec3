// The GPU's readers of quantised weights against each format's own decode.

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <string>
#include <vector>

#include "backends/cuda/kernels/dequantize.h"
#include "moe/device/transfer.h"
#include "moe/formats/affine_layout.h"
#include "moe/formats/block_layout.h"
#include "tests/cuda/device_values.h"
#include "tests/kit/matchers.h"
#include "tests/kit/trial.h"
#include "tests/layer/reference.h"

namespace moe::kit {
namespace {

// Two blocks, of which the last ends within its second strip.
constexpr int64_t kCols = 512 + 192;
constexpr int64_t kRows = 16;

// What the GPU makes of rows of `format` with these words.
std::vector<float> DecodedOnGpu(const Format& format,
                                const std::vector<uint32_t>& words) {
  const auto backend = NewBackend({.type = "cuda"}).value();
  Context host(1);
  Context& context = host.On(backend->OpenDevice().value());
  ParameterSet parameters;
  Parameter& matrix = *parameters.Add(backend->NewMatrix(
      {.name = "matrix", .shape = {1, kRows, kCols}, .format = format}));
  parameters.PlaceOn(context.device());

  EXPECT_OK(matrix.WriteEncoded(host, [&](RowRange range, uint32_t* to, int) {
    const int64_t row_words = format.RowWords(kCols);
    std::copy_n(&words[range.first * row_words], range.count * row_words, to);
    return absl::OkStatus();
  }));
  std::vector<float> got(kRows * kCols);
  cuda::WithFloats(context, Plan::Dense(1, context.scratch()),
                   cuda::GpuMatrix::Of(matrix),
                   [&](const Plan&, ConstTensor weights) {
                     CopyTensor(context, weights, {got.data(), kRows, kCols});
                   });
  return got;
}

// Every code and table at random, and scales that are powers of two.
template <typename Layout>
void ExpectExactDecoding(const std::string& name) {
  const Format format = Format::FromName(name).value();
  std::vector<uint32_t> words(kRows * format.RowWords(kCols));
  for (size_t i = 0; i < words.size(); ++i) words[i] = RandomKey(1).Bits(i);
  std::vector<float> expected(kRows * kCols);
  const BlockGeometry geometry = format.geometry();
  uint32_t* next = words.data();
  for (int64_t first = 0, count = 0; first < kRows * kCols; first += count) {
    count = std::min(geometry.block_weights, kCols - first % kCols);
    const auto [header, side, codes] = PartsOf(geometry, count, next);
    if (header != side)
      *header = std::bit_cast<uint32_t>(first % 3 ? 0.5F : -4.0F);
    if (first == 0 && header == side) *side = 0x00FF01FE;  // MXFP4's extremes.
    for (int i = 0; i < count; ++i)
      DecodeRun<Layout, 1>({}, {header, side, codes}, i, &expected[first + i]);
    next += geometry.Words(count);
  }
  const std::vector<float> got = DecodedOnGpu(format, words);
  for (size_t i = 0; i < got.size(); ++i) {
    ASSERT_TRUE(got[i] == expected[i] ||
                (std::isnan(got[i]) && std::isnan(expected[i])))
        << name << ": weight " << i << " is " << got[i] << ", not "
        << expected[i];
  }
}

TEST(Formats, DecodeEveryCodeExactly) {
  ExpectExactDecoding<Int8Layout>("int8");
  ExpectExactDecoding<Int4Layout>("int4");
  ExpectExactDecoding<Mxfp4Layout>("mxfp4");
  ExpectExactDecoding<Fp8Layout>("fp8");
  ExpectExactDecoding<Int4GroupedLayout>("int4_grouped");
}

TEST(Formats, DecodeAffineCodesAndNvfp4ToTheNearestBFloat16) {
  std::vector<Format> formats = {Format::FromName("nvfp4").value()};
  for (const NamedAffineLayout& named : kAffineFormats) {
    formats.push_back(named.layout.ToFormat().value());
    formats.back().scale_group = 40;  // Its codes may end within a word.
  }
  const std::vector<float> values = NormalValues(kRows * kCols, 2);
  for (const Format& format : formats) {
    const int64_t row_words = format.RowWords(kCols);
    std::vector<uint32_t> words(kRows * row_words);
    format.EncodeRows(values, kCols, words.data());
    const std::vector<float> got = DecodedOnGpu(format, words);
    std::vector<float> expected(kCols);
    for (int64_t row = 0; row < kRows; ++row) {
      format.Decode(&words[row * row_words], expected);
      for (int64_t col = 0; col < kCols; ++col) {
        ASSERT_NEAR(got[row * kCols + col], expected[col],
                    0x1p-8 * std::abs(expected[col]))
            << format.name() << ": row " << row << ", column " << col;
      }
    }
  }
}

MoELayer NewLayer(const std::string& format, const char* sizes) {
  LayerConfig config =
      ConfigWith(R"({"router": {"top_k": 2}, "backend": {"type": "cuda"}})",
                 sizes)
          .value();
  config.experts.weights = Format::FromName(format).value();
  return RandomLayer(config).value();
}

// Each warp gets several strips, and the last a part of one.
TEST(Formats, MultiplyRowsOfSeveralBlocks) {
  for (const char* format : {"int8", "int4", "mxfp4", "fp8", "int4_grouped",
                             "nvfp4", "int4_zero_point", "affine3_f16"}) {
    EXPECT_OK(MatchesReference(
        NewLayer(format,
                 R"({"d_model": 1212, "experts": {"count": 2, "hidden": 8}})"),
        Sample::Random(2, 1212)))
        << format;
  }
}

TEST(Formats, AreDecodedAFewExpertsAtATime) {
  const MoELayer layer = NewLayer(
      "mxfp4", R"({"d_model": 24, "experts": {"count": 19, "hidden": 8}})");
  EXPECT_OK(MatchesReference(layer, Sample::Random(160, 24)));
}

}  // namespace
}  // namespace moe::kit

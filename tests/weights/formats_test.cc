// Formats as plugins, and a format for each matrix.

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "moe/plugin/loader.h"
#include "tests/kit/backends.h"
#include "tests/kit/conformance.h"
#include "tests/kit/matchers.h"
#include "tests/kit/trial.h"
#include "tests/layer/reference.h"

namespace moe::kit {
namespace {

// Five bits, which cross words; a zero point; and a scale for each 32 weights.
void DecodeFiveBits(Block block, std::span<float> values) {
  for (size_t i = 0; i < values.size(); ++i) {
    uint32_t code = 0;
    for (size_t bit = 5 * i; bit < 5 * i + 5; ++bit)
      code = 2 * code + (block.codes[bit / 32] >> bit % 32 & 1);
    const uint32_t scale = block.side[i / 128] >> 8 * (i / 32 % 4) & 255;
    values[i] =
        static_cast<float>(scale) / 65536 *
        (static_cast<float>(code) - 14 - static_cast<float>(*block.header & 3));
  }
}

MOE_REGISTER_FORMAT({.name = "five_bits",
                     .geometry = {.block_weights = 160,
                                  .granule = 32,
                                  .code_bits = 5,
                                  .header_words = 1,
                                  .weights_per_side_word = 128},
                     .decode = DecodeFiveBits});

LayerConfig Changed(const std::string& changes) {
  return ConfigWith(kSmallLayer, changes).value();
}

TEST(Formats, ADecodeAloneRunsOnEveryBackend) {
  LayerConfig config =
      Changed(R"({"d_model": 1300, "experts": {"weights": "five_bits"}})");
  EXPECT_EQ(config.experts.weights.RowWords(161), (1 + 2 + 25) + (1 + 1 + 5));
  EXPECT_REFUSED(MoELayer::Create(config),
                 "nothing can be rounded to the format \"five_bits\"");
  const auto any_words = [](Context& context, Parameter& parameter) {
    const ParameterSpec& spec = parameter.spec();
    if (!spec.format.quantized())
      return parameter.Initialize(context, RandomKey(1));
    return parameter.WriteEncoded(
        context, [&](RowRange range, uint32_t* words, int) {
          for (int64_t i = 0; i < range.count * spec.row_words(); ++i)
            words[i] = RandomKey(range.group).Split(range.first).Bits(i);
          return absl::OkStatus();
        });
  };
  for (const std::string& backend : BackendsUnderTest()) {
    config.backend.type = backend;
    EXPECT_OK(MatchesReference(MoELayer::Create(config, any_words).value(),
                               Sample::Random(19, 1300)))
        << backend;
  }
}

TEST(Formats, AreLoadedFromAPlugin) {
  const std::string changes = R"({"experts": {"weights": "int2"}})";
  EXPECT_REFUSED(ConfigWith(kSmallLayer, changes), "int2");
  ASSERT_OK(LoadPlugin("formats/example/int2.so"));
  ASSERT_OK(LoadPlugin("formats/example/int2.so"));
  const LayerConfig config = Changed(changes);
  EXPECT_OK(MatchesReference(RandomLayer(config).value(),
                             Sample::Random(9, config.d_model)));

  const std::vector<float> exact = {-1, 0, 2, 1, 1};
  std::vector<uint32_t> words(config.experts.weights.RowWords(5), ~0U);
  config.experts.weights.Encode(exact, words.data());
  std::vector<float> decoded(5);
  config.experts.weights.Decode(words.data(), decoded);
  EXPECT_EQ(decoded, exact);
}

TEST(Formats, ThatCannotWorkAreRefusedWithTheReason) {
  static constexpr FormatDefinition kOdd = {
      "odd",
      {.block_weights = 48, .granule = 32, .code_bits = 4},
      DecodeFiveBits};
  static constexpr FormatDefinition kWide = {
      "wide", {.code_bits = 9}, DecodeFiveBits};
  static constexpr FormatDefinition kTwin = {
      "twin", {.code_bits = 4}, DecodeFiveBits};
  EXPECT_FALSE(RegisterFormat(kOdd));
  EXPECT_FALSE(RegisterFormat(kWide));
  EXPECT_TRUE(RegisterFormat(kTwin));
  EXPECT_FALSE(RegisterFormat(kTwin));
  EXPECT_REFUSED(ConfigWith(kSmallLayer, R"({"experts": {"weights": "odd"}})"),
                 "its granule is 32");
  EXPECT_REFUSED(Changed("{}").SetWeights("wide"), "its code_bits is 9");
  EXPECT_REFUSED(Changed("{}").SetWeights("twin"), "registered twice");
}

TEST(Formats, EachMatrixMayHaveItsOwn) {
  for (const std::string& backend : BackendsUnderTest()) {
    for (const char* down : {"f32", "bf16", "int8", "fp8"}) {
      LayerConfig config =
          Changed(R"({"d_model": 70, "experts": {"weights": "int4"}})");
      config.experts.options["down_weights"] = down;
      config.backend.type = backend;
      const MoELayer layer = RandomLayer(config).value();
      const auto format_of = [&](const char* name) {
        return (*layer.parameters().Find(name))->spec().format.name();
      };
      EXPECT_EQ(format_of("experts.gate_up"), "int4");
      EXPECT_EQ(format_of("experts.down"), down);
      EXPECT_OK(MatchesReference(layer, Sample::Random(9, 70))) << down;
    }
  }
}

TEST(Formats, AskingForAnotherChangesEveryMatrixAndForTheSameNone) {
  const LayerConfig mixed = Changed(R"({
      "experts": {"weights": "fp8", "scale_group": 32, "down_weights": "bf16"},
      "shared_experts": {"count": 1, "weights": "bf16"}})");
  LayerConfig config = mixed;
  ASSERT_OK(config.SetWeights("fp8"));
  EXPECT_EQ(config.ToJson(), mixed.ToJson());
  ASSERT_OK(config.SetWeights("int8"));
  const LayerSummary summary = MoELayer::Describe(config).value();
  for (const ParameterSpec& spec : summary.parameters)
    EXPECT_EQ(spec.format.name(), spec.shape.size() == 3 ? "int8" : "f32");
}

}  // namespace
}  // namespace moe::kit

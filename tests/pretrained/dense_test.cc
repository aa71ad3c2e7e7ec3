// ReadDense, against the same matrices as the layers of the golden cases load
// them.

#include <cstdint>
#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "moe/dense/dense_layer.h"
#include "moe/pretrained/read_dense.h"
#include "tests/gguf/writer.h"
#include "tests/pretrained/model.h"

namespace moe {
namespace {

using testing::ElementsAre;

constexpr char kDown[] = "model.layers.1.mlp.experts.0.down_proj";

absl::StatusOr<StoredDense> DenseOf(const fs::path& path,
                                    const std::string& name) {
  return ReadDense(*OpenModel(path).value(), name);
}

std::vector<float> FloatsOf(const StoredDense& dense) {
  Context context(2);
  std::vector<float> values(dense.outputs() * dense.inputs());
  EXPECT_OK(dense.ReadFloats(context, values));
  return values;
}

TEST(Dense, HasTheFormatAndValuesThatALayerGivesIt) {
  for (const char* name :
       {"deepseek_v3", "deepseek_v3-fp8", "deepseek_v3-int4",
        "qwen3_moe-int4_asymmetric", "qwen3_moe-int8_asymmetric",
        "qwen3_moe-int8_rows", "qwen3_moe-awq", "qwen3_moe-gptq",
        "qwen3_moe-gptq_v2_int8", "qwen3_moe-gptq_desc_act", "qwen3_moe-nvfp4",
        "qwen3_moe-nvfp4_modelopt"}) {
    SCOPED_TRACE(name);
    MoELayer layer = Load(CasePath(name)).value();
    const Parameter& all = **layer.parameters().Find("experts.down");
    std::vector<float> expected = all.ToFloats();
    expected.resize(all.spec().rows() * all.spec().cols());

    const StoredDense dense = DenseOf(CasePath(name), kDown).value();
    EXPECT_EQ(dense.quantized, absl::StrContains(name, '-'));
    EXPECT_TRUE(dense.format() == all.spec().format);
    EXPECT_EQ(dense.inputs(), all.spec().cols());
    EXPECT_EQ(FloatsOf(dense), expected);
    DenseLayer linear = DenseLayer::Create({.inputs = dense.inputs(),
                                            .outputs = dense.outputs(),
                                            .weights = dense.format()})
                            .value();
    Context context(1);
    ASSERT_OK(dense.weight.CopyTo(context, linear.weight()));
    EXPECT_EQ(linear.weight().ToFloats(), expected);
  }
}

// Its shapes would also suit other bits, with another number of inputs.
TEST(Dense, HasTheBitsThatMlxGivesItsModule) {
  const fs::path folder = CasePath("deepseek_v3-mlx_mixed");
  const StoredDense down =
      DenseOf(folder, "model.layers.1.mlp.shared_experts.down_proj").value();
  EXPECT_EQ(down.format().name(), "affine2");
  EXPECT_EQ(FloatsOf(down), Load(folder)
                                ->parameters()
                                .Find("shared_experts.down")
                                .value()
                                ->ToFloats());
}

TEST(Dense, NamesItsTensorsAndRefusesOthersButABias) {
  Model model("deepseek_v3-int4");
  const std::string down = kDown;
  model.tensors[down + ".bias"] = RawTensor::Floats({1}, {1});
  EXPECT_THAT(DenseOf(model.Save(), down).value().tensors,
              ElementsAre(down + ".weight_packed", down + ".weight_scale",
                          down + ".weight_shape"));
  model.tensors[down + ".pre_quant_scale"] = RawTensor::Floats({1}, {1});
  EXPECT_REFUSED(DenseOf(model.Save(), down), "pre_quant_scale");
}

TEST(Dense, IsNotFoundOnlyIfNothingOfItIsStored) {
  Model model("deepseek_v3-int4");
  model.tensors.erase(std::string(kDown) + ".weight_scale");
  model.tensors["model.norm.weight"] = RawTensor::Floats({2}, {3, 4});
  const fs::path folder = model.Save();
  EXPECT_TRUE(absl::IsNotFound(DenseOf(folder, "lm_head").status()));
  EXPECT_TRUE(absl::IsInvalidArgument(DenseOf(folder, kDown).status()));
  EXPECT_THAT(FloatsOf(DenseOf(folder, "model.norm").value()),
              ElementsAre(3, 4));
}

TEST(Dense, ComesFromAGgufFileByItsTensorsName) {
  files::Gguf file = {
      {{"general.architecture", "\"llama\""}, {"llama.block_count", "1"}}};
  file.tensors["blk.0.ffn_gate_inp.weight"] = {
      .shape = {2}, .bytes = RawTensor::Floats({}, {5, 6}).bytes};
  // Q8_0: an f16 scale of 2, and 32 codes.
  const std::string block = std::string("\0\x40", 2) + std::string(32, 3);
  file.tensors["output.weight"] = {
      .type = 8, .shape = {2, 32}, .bytes = block + block};
  const fs::path path = files::NewFolder() / "model.gguf";
  files::Write(path, file.Bytes());

  const StoredDense head = DenseOf(path, "output.weight").value();
  EXPECT_TRUE(head.quantized);
  EXPECT_EQ(head.format().name(), "q8_0");
  EXPECT_EQ(FloatsOf(head), std::vector<float>(64, 6));
  EXPECT_THAT(FloatsOf(DenseOf(path, "blk.0.ffn_gate_inp.weight").value()),
              ElementsAre(5, 6));
  EXPECT_TRUE(absl::IsNotFound(DenseOf(path, "absent").status()));
}

}  // namespace
}  // namespace moe

// ggml's types against the `gguf` package, and GGUF files against the Hugging
// Face folders of the same models.

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "moe/base/status.h"
#include "moe/formats/ggml_type.h"
#include "moe/io/gguf_reader.h"
#include "moe/pretrained/open_model.h"
#include "tests/cli/run_moe.h"
#include "tests/gguf/writer.h"
#include "tests/io/files.h"
#include "tests/kit/matchers.h"

namespace moe {
namespace {

namespace fs = std::filesystem;

constexpr char kTypes[] = "tests/gguf/types.gguf";

std::vector<float> ValuesOf(const GgufTensor& tensor) {
  std::vector<float> values(tensor.shape[0] * tensor.shape[1]);
  Arena scratch;
  EXPECT_OK(tensor.ReadRows(0, tensor.shape[0], Format(),
                            reinterpret_cast<uint32_t*>(values.data()),
                            scratch));
  return values;
}

TEST(GgmlTypes, HaveTheValuesOfTheGgufPackageAndGiveTheirBytesBack) {
  const GgufReader file = GgufReader::Open(kTypes).value();
  ASSERT_EQ(file.tensors().size(), 20);
  for (const auto& [name, tensor] : file.tensors()) {
    if (name.ends_with(".values")) continue;
    SCOPED_TRACE(name);
    ASSERT_OK(tensor.CheckedFormat());
    EXPECT_EQ(ValuesOf(tensor), ValuesOf(file.tensors().at(name + ".values")));

    const GgmlRows rows = GgmlRows::Of(tensor.type).value();
    const int64_t cols = tensor.shape[1];
    EXPECT_EQ(4 * rows.format().RowWords(2048), rows.Bytes(2048));
    std::vector<std::byte> stored(2 * rows.Bytes(cols));
    ASSERT_OK(tensor.file->Read(tensor.offset, stored.size(), stored.data()));
    std::vector<uint32_t> words(2 * rows.format().RowWords(cols));
    rows.Import(stored.data(), 2, cols, words.data());
    std::vector<std::byte> again(stored.size());
    rows.Export(words.data(), 2, cols, again.data());
    EXPECT_EQ(again, stored);
  }
}

TEST(GgufReader, ReadsKeysOfEachKind) {
  const GgufReader file = GgufReader::Open(kTypes).value();
  EXPECT_EQ(file.Text("general.architecture").value(), "none");
  EXPECT_EQ(file.Number("fraction").value(), 0.25);
  EXPECT_EQ(file.Count("absent", 7).value(), 7);
  EXPECT_REFUSED(file.Count("negative"), "key \"negative\" is -3");
  EXPECT_REFUSED(file.Count("numbers", 1), "must be a number");
  EXPECT_REFUSED(file.Text("absent"), "is missing");
}

// Layer 1 of a model, under llama.cpp's names.
files::Gguf Converted(const MoELayer& layer, const std::string& architecture,
                      std::map<std::string, std::string> keys) {
  const LayerConfig& config = layer.config();
  keys["block_count"] = "2";
  keys["embedding_length"] = absl::StrCat(config.d_model);
  keys["expert_count"] = absl::StrCat(config.experts.count);
  keys["expert_used_count"] = absl::StrCat(config.router.top_k);
  files::Gguf file = {{{"general.architecture", '"' + architecture + '"'}}};
  for (const auto& [key, value] : keys)
    file.keys[architecture + "." + key] = value;
  const std::map<std::string, std::vector<std::string>> names = {
      {"router.weight", {"ffn_gate_inp.weight"}},
      {"router.linear_bias", {"ffn_gate_inp.bias"}},
      {"router.selection_bias", {"exp_probs_b.bias"}},
      {"experts.gate_up", {"ffn_gate_exps.weight", "ffn_up_exps.weight"}},
      {"experts.gate_up_bias", {"ffn_gate_exps.bias", "ffn_up_exps.bias"}},
      {"experts.down", {"ffn_down_exps.weight"}},
      {"experts.down_bias", {"ffn_down_exps.bias"}},
      {"shared_experts.gate_up",
       {"ffn_gate_shexp.weight", "ffn_up_shexp.weight"}},
      {"shared_experts.down", {"ffn_down_shexp.weight"}},
      {"shared_gate.weight", {"ffn_gate_inp_shexp.weight"}}};
  for (int64_t i = 0; i < layer.parameters().size(); ++i) {
    const ParameterSpec& spec = layer.parameters()[i].spec();
    const std::vector<float> values = layer.parameters()[i].ToFloats();
    const std::vector<std::string>& parts = names.at(spec.name);
    const size_t run = values.size() / spec.shape[0] / parts.size();
    for (size_t at = 0; at < values.size(); at += run) {
      files::Gguf::Tensor& tensor =
          file.tensors["blk.1." + parts[at / run % parts.size()]];
      tensor.shape.assign(spec.shape.begin(), spec.shape.end());
      if (parts.size() == 2) tensor.shape[1] /= 2;
      tensor.bytes.append(reinterpret_cast<const char*>(&values[at]), 4 * run);
    }
  }
  return file;
}

std::vector<float> OutputOf(const MoELayer& layer) {
  constexpr int64_t kTokens = 40;
  std::vector<float> x(kTokens * layer.config().d_model);
  // Large enough to reach gpt-oss's limits.
  for (size_t i = 0; i < x.size(); ++i) x[i] = 4 * RandomKey(1).Normal(i);
  const Tensor view(x.data(), kTokens, layer.config().d_model);
  Context context(1);
  EXPECT_OK(layer.Forward(context, {.x = view}, view));
  return x;
}

MoELayer Published(const std::string& name) {
  StoredLayer stored =
      OpenModel("tests/pretrained/cases/" + name).value()->Layer(1).value();
  EXPECT_OK(stored.config.SetWeights("f32"));
  if (name == "gpt_oss") {  // A GGUF file cannot have other limits.
    Json::Value& options = stored.config.experts.options;
    options["gate_limit"] = options["up_limit"] = 7;
  }
  return stored.Load().value();
}

absl::StatusOr<MoELayer> Load(const fs::path& path) {
  MOE_ASSIGN_OR_RETURN(const auto model, OpenModel(path));
  MOE_ASSIGN_OR_RETURN(const StoredLayer stored,
                       model->Layer(model->Layers().front()));
  return stored.Load();
}

fs::path Written(const std::string& bytes) {
  const fs::path path = files::NewFolder() / "model.gguf";
  files::Write(path, bytes);
  return path;
}

TEST(GgufModels, ComputeWhatTheirPublishedFoldersDo) {
  using Keys = std::map<std::string, std::string>;
  const Keys v2 = {{"expert_weights_scale", "2.5"},
                   {"expert_group_count", "4"},
                   {"expert_group_used_count", "2"}};
  Keys v3 = v2;
  v3.insert({{"expert_weights_norm", "1"}, {"expert_gating_func", "2"}});
  const Keys glm = {{"expert_weights_scale", "2.5"},
                    {"expert_weights_norm", "1"}};
  const struct {
    std::string folder;
    std::string architecture;
    Keys keys;
  } cases[] = {{"mixtral", "llama"},
               {"qwen2_moe", "qwen2moe"},
               {"qwen3_moe", "qwen3moe"},
               {"qwen3_next", "qwen3next"},
               {"qwen3_5_moe", "qwen35moe"},
               {"qwen3_vl_moe", "qwen3vlmoe"},
               {"gpt_oss", "gpt-oss"},
               {"deepseek_v2", "deepseek2", v2},
               {"deepseek_v3", "deepseek2", v3},
               {"deepseek_v32", "deepseek32", v3},
               {"glm4_moe", "glm4moe", glm},
               {"glm_moe_dsa", "glm-dsa", v3},
               {"granitemoe", "granitemoe"},
               {"granitemoehybrid", "granitehybrid"},
               {"olmoe", "olmoe"}};
  for (const auto& [folder, architecture, keys] : cases) {
    SCOPED_TRACE(folder);
    const MoELayer published = Published(folder);
    const absl::StatusOr<MoELayer> layer =
        Load(Written(Converted(published, architecture, keys).Bytes()));
    ASSERT_OK(layer);
    EXPECT_LT(files::RelativeError(OutputOf(*layer), OutputOf(published)),
              1e-5);
  }
}

TEST(GgufModels, OpenFromAnyPartOfASplitFile) {
  const MoELayer published = Published("qwen2_moe");
  files::Gguf parts[2] = {Converted(published, "qwen2moe", {})};
  parts[1].tensors.insert(parts[0].tensors.extract("blk.1.ffn_up_exps.weight"));
  const fs::path folder = files::NewFolder();
  const std::vector<fs::path> paths = {folder / "m-00001-of-00002.gguf",
                                       folder / "m-00002-of-00002.gguf"};
  for (const int i : {0, 1}) {
    parts[i].keys["split.count"] = "2";
    parts[i].keys["split.no"] = absl::StrCat(i);
    files::Write(paths[i], parts[i].Bytes());
  }
  for (const fs::path& path : paths) {
    EXPECT_LT(
        files::RelativeError(OutputOf(Load(path).value()), OutputOf(published)),
        1e-5);
    EXPECT_EQ(FilesOfModel(path), paths);
  }
  EXPECT_REFUSED(Load(Written(parts[0].Bytes())),
                 "its name must end in -00001-of-00002.gguf");
  fs::remove(paths[1]);
  EXPECT_REFUSED(Load(paths[0]), "m-00002-of-00002.gguf: No such file");
}

TEST(GgufModels, KeepTheirTypes) {
  const fs::path path =
      Written(files::GgufFromOutline(files::GgufOutlines()[1]));
  const MoELayer layer = Load(path).value();
  const GgufReader file = GgufReader::Open(path).value();
  for (const auto& [matrix, format] :
       {std::pair<std::string, std::string>("gate_up", "q4_k"),
        {"down", "mxfp4_gguf"}}) {
    const Parameter& parameter = **layer.parameters().Find("experts." + matrix);
    EXPECT_EQ(parameter.spec().format.name(), format);
    GgufTensor tensor =
        file.tensors().at("blk.0.ffn_" + matrix + "_exps.weight");
    tensor.shape = {tensor.shape[0] * tensor.shape[1], tensor.shape[2]};
    EXPECT_EQ(parameter.ToFloats(), ValuesOf(tensor));
  }
  const cli::Outcome inspected = cli::RunMoe({"inspect", path});
  EXPECT_THAT(inspected.out, testing::HasSubstr("gpt-oss in GGUF"))
      << inspected.err;
}

TEST(GgufModels, ThatCannotWorkAreRefusedByName) {
  const std::string_view cases[][3] = {
      {"\"deepseek2\"", "\"grok\"",
       "the architecture \"grok\" is not supported"},
      {"weight: 8 4", "weight: 16 4",
       "ffn_down_exps.weight\" has the type IQ2_XXS"},
      {"weight: 8 4", "weight: 12 4",
       "rows of 32 weights, but a block of q4_k has 256"},
      {"weight: 2 4 32", "weight: 2 4 31",
       "has shape [4, 31, 32], but must be [4, 32, 32]"},
      {"weight: 2 4 32", "weight: 2 4294967296 4294967296",
       "a dimension is 4294967296"},
      {"+blk.1.ffn_up_exps", "+other",
       "\"blk.1.ffn_up_exps.weight\" is missing"},
      {"@: 4 3", "+blk.1.ffn_up_exps.scale: 0 4", "has no use for it"},
      {"func: 2", "func: 4", "\"deepseek2.expert_gating_func\" is 4"},
      {"used_count: 2", "used_count: 2.5", "must be a whole number"},
      {"used_count: 2", "used_count: 9", "top_k"},
      {"layers: 0", "layers: 1", "the model has no MoE layer"},
      {"block_count: 2", "block_count: 5000", "may be at most 4096"},
      {"alignment: 32", "alignment: 0", "must be a power of two"},
      {"@: 4 3", "@: 0 0", "not a GGUF file"},
      {"@: 4 3", "@: 4 1", "version is 1"},
      {"@: 4 3", "@: 4 0\n@: 7 3", "big-endian"},
      {"@: 4 3", "@: 12 1", "the number of tensors is"},
      {"@: 4 3", "@: 300", "but the file has 300"},
      {"@: 4 3", "@: 3000", "is its download unfinished?"}};
  for (const auto& [from, to, message] : cases) {
    const auto layer = Load(Written(files::GgufFromOutline(
        absl::StrReplaceAll(files::GgufOutlines()[0], {{from, to}}))));
    EXPECT_REFUSED(layer, std::string(message));
    EXPECT_REFUSED(layer, "model.gguf");
  }
}

}  // namespace
}  // namespace moe

#include "tests/fuzz/readers.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "moe/base/status.h"
#include "moe/config/json.h"
#include "moe/pretrained/open_model.h"
#include "moe/training/checkpoint.h"
#include "tests/fuzz/outline.h"
#include "tests/gguf/writer.h"
#include "tests/io/files.h"

namespace moe::fuzz {
namespace {

namespace fs = std::filesystem;

constexpr char kModel[] = "model.safetensors";
constexpr char kTrainingCheckpoint[] = "tests/io/checkpoint1.safetensors";

void Require(bool holds, std::string_view claim) {
  if (!holds) throw std::logic_error(absl::StrCat("not so: ", claim));
}

absl::StatusOr<bool> IsSmall(const LayerConfig& config) {
  MOE_ASSIGN_OR_RETURN(const LayerSummary summary, MoELayer::Describe(config));
  return summary.bytes <= 1 << 18;
}

struct Tokens {
  static constexpr int64_t kCount = 3;
  static constexpr int32_t kIds[kCount] = {0, 1, 2};

  explicit Tokens(const MoELayer& layer)
      : values(kCount * layer.config().d_model, 0.5F),
        view(values.data(), kCount, layer.config().d_model) {}

  Batch batch() const { return {.x = view, .token_ids = kIds}; }

  std::vector<float> values;
  Tensor view;
};

absl::Status Run(const MoELayer& layer) {
  Context context(1);
  const Tokens tokens(layer);
  Cache cache;
  Gradients gradients;
  MOE_RETURN_IF_ERROR(
      layer.Forward(context, tokens.batch(), tokens.view, &cache));
  return layer.Backward(context, cache, tokens.view, tokens.view, gradients);
}

absl::Status Train(Context& context, Trainer& trainer) {
  const Tokens tokens(trainer.layer());
  MOE_RETURN_IF_ERROR(trainer.Forward(context, tokens.batch(), tokens.view));
  MOE_RETURN_IF_ERROR(trainer.Backward(context, tokens.view, tokens.view));
  return trainer.Step(context).status();
}

// The first and the last layer. Returns whether they are small.
absl::StatusOr<bool> RunModel(const fs::path& path) {
  MOE_ASSIGN_OR_RETURN(const auto model, OpenModel(path));
  std::vector<int64_t> indices = model->Layers();
  if (indices.size() > 2) indices.erase(indices.begin() + 1, indices.end() - 1);
  for (const int64_t index : indices) {
    MOE_ASSIGN_OR_RETURN(StoredLayer stored, model->Layer(index));
    if (!IsSmall(stored.config).value()) return false;
    stored.config.backend.threads = 1;
    MOE_ASSIGN_OR_RETURN(const MoELayer layer, stored.Load());
    MOE_RETURN_IF_ERROR(Run(layer));
  }
  return true;
}

std::vector<std::string> ConfigSeeds() {
  return absl::StrSplit(files::Read("tests/fuzz/configs.txt"), "\n\n");
}

absl::Status ReadConfig(std::string_view input, const fs::path& /*folder*/) {
  MOE_ASSIGN_OR_RETURN(LayerConfig config, LayerConfig::FromText(input));
  MOE_ASSIGN_OR_RETURN(const bool small, IsSmall(config));
  const absl::StatusOr<LayerConfig> again =
      LayerConfig::FromText(ToJsonText(config.ToJson()));
  Require(again.ok() && IsSmall(*again).ok(), "a saved config is valid");
  if (!small) return absl::OkStatus();
  config.backend.threads = 1;
  MOE_ASSIGN_OR_RETURN(MoELayer layer, MoELayer::Create(config));
  MOE_RETURN_IF_ERROR(Run(layer));
  if (config.experts.weights.quantized()) return absl::OkStatus();
  MOE_ASSIGN_OR_RETURN(Trainer trainer, Trainer::Create(std::move(layer)));
  Context context(1);
  return Train(context, trainer);
}

// An input is a whole file, or else a header and the data with a NUL between,
// so that a header can change its length.
std::vector<std::string> SafetensorsSeeds() {
  std::vector<std::string> seeds;
  const std::string folder = files::NewFolder();
  files::RawTensors tensors;
  for (int i = 0; i < static_cast<int>(ElementType::kOther); ++i) {
    const auto type = static_cast<ElementType>(i);
    tensors[absl::StrCat("t", i % 3)] = {
        type, Shape(i % 4, 2), std::string(SizeOf(type) << i % 4, 'x')};
    files::WriteTensors(folder + "/seed", tensors, {{"format", "pt"}});
    const std::string file = files::Read(folder + "/seed");
    const size_t end = file.find_first_not_of(' ', file.rfind('}') + 1);
    seeds.push_back(file);
    seeds.push_back(
        absl::StrReplaceAll(file.substr(8, end - 8), {{",\"", ",\n\""}}) +
        '\0' + file.substr(end));
  }
  fs::remove_all(folder);
  return seeds;
}

absl::Status ReadSafetensors(std::string_view input, const fs::path& folder) {
  const size_t cut = input.find('\0');
  files::Write(folder / kModel,
               input.starts_with("{\"") && cut != std::string_view::npos
                   ? files::Framed(input.substr(0, cut), input.substr(cut + 1))
                   : std::string(input));
  MOE_ASSIGN_OR_RETURN(const SafetensorsReader reader,
                       SafetensorsReader::Open(folder / kModel));
  for (const auto& [name, tensor] : reader.tensors()) {
    Require(tensor.Floats().ok() == (tensor.type != ElementType::kOther) &&
                tensor.Integers().ok() == IsInteger(tensor.type),
            "the tensors of a file that opens can be read");
  }
  return absl::OkStatus();
}

// Hugging Face folders, and moekit's own files.
std::vector<std::string> CheckpointSeeds() {
  std::vector<std::string> seeds = {
      Outline(kTrainingCheckpoint, kModel),
      Outline("tests/io/version1.safetensors", kModel)};
  const fs::path cases = "tests/pretrained/cases";
  for (const std::string& name : files::List(cases)) {
    if (!fs::is_directory(cases / name)) continue;
    std::string& seed = seeds.emplace_back();
    for (const std::string& file : files::List(cases / name)) {
      if (file != "case.safetensors")
        seed += Outline(cases / name / file, file);
    }
  }
  return seeds;
}

absl::Status ReadCheckpoint(std::string_view input, const fs::path& folder) {
  WriteOutlined(input, folder);
  if (fs::exists(folder / "config.json")) return RunModel(folder).status();
  MOE_ASSIGN_OR_RETURN(const bool small, RunModel(folder / kModel));
  const absl::StatusOr<CheckpointReader> reader =
      CheckpointReader::Open(folder / kModel);
  if (!small || !reader.ok()) return absl::OkStatus();
  MOE_RETURN_IF_ERROR(reader->Notes().status());
  Context context(1);
  MOE_ASSIGN_OR_RETURN(Trainer trainer,
                       reader->LoadTrainer(context, 0, {.threads = 1}));
  return Train(context, trainer);
}

absl::Status ReadGguf(std::string_view input, const fs::path& folder) {
  const fs::path path = folder / "model.gguf";
  files::Write(path, files::GgufFromOutline(input));
  return RunModel(path).status();
}

constexpr Reader kReaders[] = {
    {"config", ConfigSeeds, ReadConfig},
    {"safetensors", SafetensorsSeeds, ReadSafetensors},
    {"checkpoint", CheckpointSeeds, ReadCheckpoint},
    {"gguf", files::GgufOutlines, ReadGguf}};

}  // namespace

std::span<const Reader> Readers() { return kReaders; }

}  // namespace moe::fuzz

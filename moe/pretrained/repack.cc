#include "moe/pretrained/repack.h"

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>

#include "absl/strings/match.h"
#include "moe/base/buffer.h"
#include "moe/base/status.h"
#include "moe/config/json.h"
#include "moe/pretrained/folder_writer.h"
#include "moe/pretrained/open_model.h"
#include "moe/pretrained/packed_file.h"
#include "moe/pretrained/shards.h"

namespace moe {
namespace {

namespace fs = std::filesystem;
using pretrained::Shards;
using Names = std::set<std::string, std::less<>>;

// Parts of the names of files that hold weights, or say how they are quantised.
constexpr std::string_view kLeftOut[] = {
    ".safetensors", ".bin", ".gguf", ".pt", "quant_config", "quantize_config"};

absl::Status CopyBytes(const InputFile& from, int64_t offset, int64_t bytes,
                       OutputFile& to) {
  const Buffer piece(std::min<int64_t>(bytes, 1 << 20));
  for (int64_t done = 0; done < bytes; done += piece.bytes()) {
    const int64_t count = std::min(piece.bytes(), bytes - done);
    MOE_RETURN_IF_ERROR(from.Read(offset + done, count, piece.As<void>()));
    MOE_RETURN_IF_ERROR(to.Write(piece.As<void>(), count));
  }
  return absl::OkStatus();
}

absl::Status CopyOtherFiles(const fs::path& from, const fs::path& to) {
  for (const std::string& name : pretrained::ListFolder(from)) {
    std::error_code ignored;
    if (!fs::is_regular_file(from / name, ignored) || name.starts_with('.') ||
        std::ranges::any_of(kLeftOut, [&](std::string_view part) {
          return absl::StrContains(name, part);
        })) {
      continue;
    }
    MOE_ASSIGN_OR_RETURN(const auto source, InputFile::Open(from / name));
    MOE_ASSIGN_OR_RETURN(OutputFile copy, OutputFile::Create(to / name));
    MOE_RETURN_IF_ERROR(CopyBytes(*source, 0, source->bytes(), copy));
    MOE_RETURN_IF_ERROR(copy.Commit());
  }
  return absl::OkStatus();
}

absl::Status MarkAsPacked(const fs::path& path) {
  MOE_ASSIGN_OR_RETURN(Json::Value config, ReadJsonFile(path));
  config.removeMember("quantization");
  if (std::as_const(config)["text_config"].isObject())
    config["text_config"].removeMember("quantization_config");
  Json::Value& scheme = config["quantization_config"];
  if (!scheme.isObject() || scheme["quant_method"] != "moekit") scheme = {};
  scheme["quant_method"] = "moekit";
  return WriteFile(path, ToJsonText(config, /*indented=*/true) + "\n");
}

// The new config no longer says how to read these.
absl::Status AddQuantizedDense(const ModelWeights& model, const Shards& shards,
                               FolderWriter& folder, Names& taken) {
  for (const std::string& module : model.DenseNames()) {
    const auto weight = shards.Get(module + ".weight");
    const bool plain =
        weight.ok() && IsFloat(weight->type) && SizeOf(weight->type) > 1;
    if (plain || taken.contains(shards.Under(module + ".").back())) continue;
    MOE_ASSIGN_OR_RETURN(const StoredDense dense, model.Dense(module));
    folder.Add(module + ".weight", dense.weight);
    taken.insert(dense.tensors.begin(), dense.tensors.end());
  }
  return absl::OkStatus();
}

absl::Status WriteTheRest(const Shards& shards, const Names& taken,
                          const FolderWriter& folder) {
  SafetensorsWriter writer;
  writer.SetMetadata("format", "pt");
  writer.SetMetadata(kPackedFileKey, folder.packed_file());
  for (const std::string_view name : shards.Under("")) {
    if (taken.contains(name)) continue;
    MOE_ASSIGN_OR_RETURN(const StoredTensor tensor,
                         shards.Get(std::string(name)));
    writer.Add(tensor.name, tensor.type, tensor.shape, [=](OutputFile& file) {
      return CopyBytes(*tensor.file, tensor.offset, tensor.bytes, file);
    });
  }
  return writer.Write(folder.staging() / "model.safetensors");
}

}  // namespace

absl::Status Repack(Context& context, const fs::path& from,
                    std::span<const RoutedExperts> experts,
                    const fs::path& to) {
  const fs::path config = FilesOfModel(from).front();
  if (config.filename() != "config.json") {
    return Invalid(from.string(),
                   ": only a Hugging Face folder can be written as a folder");
  }
  const fs::path source = config.parent_path();
  if (std::error_code ignored; fs::equivalent(source, to, ignored))
    return Invalid(to.string(), " is the model itself; choose another folder");
  MOE_ASSIGN_OR_RETURN(const auto model, ModelWeights::Open(source));
  MOE_ASSIGN_OR_RETURN(const auto shards, Shards::Open(source));
  MOE_ASSIGN_OR_RETURN(const auto folder, FolderWriter::Begin(to));
  Names taken;
  for (const RoutedExperts& layer : experts) {
    taken.insert(layer.tensors.begin(), layer.tensors.end());
    for (const StoredParameter& parameter : layer.parameters)
      folder->Add(layer.block + parameter.spec.name, parameter);
  }
  MOE_RETURN_IF_ERROR(AddQuantizedDense(*model, *shards, *folder, taken));
  MOE_RETURN_IF_ERROR(WriteTheRest(*shards, taken, *folder));
  MOE_RETURN_IF_ERROR(CopyOtherFiles(source, folder->staging()));
  MOE_RETURN_IF_ERROR(MarkAsPacked(folder->staging() / "config.json"));
  return folder->Commit(context);
}

}  // namespace moe

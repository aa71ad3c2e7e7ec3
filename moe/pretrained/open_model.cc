#include "moe/pretrained/open_model.h"

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "moe/base/status.h"
#include "moe/io/gguf_reader.h"
#include "moe/io/layer_file.h"
#include "moe/pretrained/gguf_model.h"
#include "moe/pretrained/published_model.h"
#include "moe/pretrained/read_block.h"
#include "moe/pretrained/read_module.h"

namespace moe {
namespace pretrained {
namespace {

namespace fs = std::filesystem;

constexpr char kConfig[] = "config.json";

// What comes before the index of a language model's layer. Vision towers and
// multi-token prediction heads have layers too, so the whole of it must match.
constexpr std::string_view kLayerPrefixes[] = {
    "model.layers.",
    "model.language_model.layers.",
    "language_model.model.layers.",
    "language_model.layers.",
    "thinker.model.layers.",
    "thinker.model.language_model.layers.",
    "model.decoder.layers.",
    "backbone.layers.",
    "transformer.blocks.",
    "encoder.block.",
    "layers.",
    "blocks."};
constexpr std::string_view kDecoderPrefix = "decoder.block.";

using Places = std::map<int64_t, BlockPlace>;

class Checkpoint final : public PublishedModel {
 public:
  absl::Status ReadConfig(const fs::path& folder) {
    MOE_ASSIGN_OR_RETURN(config_, ModelConfig::Read(folder / kConfig));
    absl::StatusOr<Schemes> schemes =
        Schemes::FromConfig(config_.quantization());
    MOE_RETURN_IF_ERROR(
        Within(config_.path() + ": quantization_config", schemes.status()));
    schemes_ = *std::move(schemes);
    return absl::OkStatus();
  }

  absl::Status Open(const fs::path& folder) {
    MOE_RETURN_IF_ERROR(ReadConfig(folder));
    MOE_ASSIGN_OR_RETURN(shards_, Shards::Open(folder));
    return FindLayers();
  }

  std::string Description() const override { return config_.family(); }

  std::vector<int64_t> Layers() const override {
    std::vector<int64_t> layers;
    layers.reserve(places_.size());
    for (const auto& [index, place] : places_) layers.push_back(index);
    return layers;
  }

  absl::StatusOr<std::set<std::string>> ShardsOfLayer(int64_t index) const {
    MOE_RETURN_IF_ERROR(CheckIndex(index));
    MOE_RETURN_IF_ERROR(config_.RowFor(index).status());
    return ShardsOf({*shards_, places_.at(index)}, config_.names());
  }

  absl::StatusOr<std::vector<RoutedExperts>> Experts() const override {
    std::vector<RoutedExperts> all;
    for (const auto& [index, place] : places_) {
      MOE_ASSIGN_OR_RETURN(
          all.emplace_back(),
          ReadRoutedExperts(config_, schemes_, index, {*shards_, place}));
    }
    return all;
  }

  std::vector<std::string> DenseNames() const override {
    std::vector<std::string> modules;
    for (std::string_view name : shards_->Under("")) {
      for (const char* leaf : {".weight", ".weight_packed", ".qweight"}) {
        if (absl::ConsumeSuffix(&name, leaf)) modules.emplace_back(name);
      }
    }
    return modules;
  }

  absl::StatusOr<StoredDense> Dense(std::string_view name) const override {
    return ReadModule(*shards_, schemes_, name);
  }

 private:
  absl::StatusOr<StoredLayer> Describe(int64_t index) const override {
    return ReadBlock(config_, schemes_, index, {*shards_, places_.at(index)});
  }

  absl::StatusOr<Places> SparseBlocks(std::string_view prefix,
                                      const std::string& block) const {
    Places places;
    int64_t last = -1;
    for (std::string_view name : shards_->Under(prefix)) {
      name.remove_prefix(prefix.size());
      int32_t index = 0;
      if (!absl::SimpleAtoi(name.substr(0, name.find('.')), &index) ||
          index < 0 || std::exchange(last, index) == index) {
        continue;
      }
      if (index >= kMostLayers) {
        return Invalid(config_.path(), ": the model has a layer ", index,
                       ", but may have at most ", kMostLayers, " layers");
      }
      // "mlp." is transformers' own name for most blocks.
      for (const std::string& candidate : {block, std::string("mlp.")}) {
        const BlockPlace place{absl::StrCat(prefix, index, "."), candidate};
        if (IsSparse({*shards_, place}, config_.names()))
          places.emplace(index, place);
      }
    }
    return places;
  }

  absl::Status FindLayers() {
    const Json::Value& names = config_.names();
    for (const std::string_view prefix : kLayerPrefixes) {
      if (!places_.empty()) break;
      MOE_ASSIGN_OR_RETURN(places_,
                           SparseBlocks(prefix, names["block"].asString()));
    }
    if (names.isMember("decoder_block")) {
      MOE_ASSIGN_OR_RETURN(const auto encoder, config_.Count("num_layers", 0));
      constexpr int64_t kUsualEncoderLayers = 12;
      MOE_ASSIGN_OR_RETURN(
          const Places decoder,
          SparseBlocks(kDecoderPrefix, names["decoder_block"].asString()));
      for (const auto& [index, place] : decoder) {
        places_.emplace(encoder.value_or(kUsualEncoderLayers) + index, place);
      }
    } else {
      // Those that follow are for multi-token prediction.
      MOE_ASSIGN_OR_RETURN(const auto count,
                           config_.Count("num_hidden_layers", 0));
      if (count) places_.erase(places_.lower_bound(*count), places_.end());
    }
    if (!places_.empty()) return absl::OkStatus();
    return shards_->Lacks(absl::StrCat(
        "MoE layer, in which a ", config_.family(),
        " model has a tensor such as \"", names["block"].asString(),
        names["router"].asString(), "\""));
  }

  ModelConfig config_;
  Schemes schemes_;
  std::unique_ptr<Shards> shards_;
  Places places_;
};

bool IsFolder(const fs::path& path) {
  std::error_code ignored;
  return fs::is_directory(path, ignored);
}

// The commit that a reference in the Hugging Face cache names, if any.
std::string Revision(const fs::path& reference) {
  constexpr int64_t kLongest = 256;
  const auto file = InputFile::Open(reference);
  if (!file.ok()) return "";
  std::string text(std::min((*file)->bytes(), kLongest), ' ');
  if (!(*file)->Read(0, std::ssize(text), text.data()).ok()) return "";
  return std::string(absl::StripAsciiWhitespace(text));
}

// A model's folder in that cache stands for its current snapshot.
fs::path Snapshot(const fs::path& folder) {
  const std::string revision = Revision(folder / "refs/main");
  const std::vector<std::string> all = ListFolder(folder / "snapshots");
  // Looked up in the list, so that it cannot lead anywhere else.
  for (const std::string& name : all) {
    if (name == revision || (revision.empty() && all.size() == 1))
      return folder / "snapshots" / name;
  }
  return folder;
}

fs::path FolderOf(const fs::path& path) {
  if (IsFolder(path)) return Snapshot(path);
  return path.has_parent_path() ? path.parent_path() : ".";
}

// Whether `path` stands for a Hugging Face folder.
bool IsCheckpoint(const fs::path& path) {
  if (IsFolder(path) || path.filename() == kConfig) return true;
  const absl::StatusOr<SafetensorsReader> file = SafetensorsReader::Open(path);
  if (file.ok() ? LayerFile::Recognizes(*file) : path.extension() != ".json")
    return false;
  return Shards::Files(FolderOf(path)).contains(path.filename());
}

}  // namespace
}  // namespace pretrained

absl::StatusOr<std::unique_ptr<StoredModel>> OpenModel(
    const std::filesystem::path& path) {
  using Result = absl::StatusOr<std::unique_ptr<StoredModel>>;
  return CatchFailures([&]() -> Result {
    if (!pretrained::IsFolder(path))
      MOE_RETURN_IF_ERROR(InputFile::Open(path).status());
    if (GgufReader::Recognizes(path)) return pretrained::OpenGguf(path);
    if (!pretrained::IsCheckpoint(path)) {
      MOE_ASSIGN_OR_RETURN(LayerFile own, LayerFile::Open(path));
      return std::make_unique<LayerFile>(std::move(own));
    }
    auto checkpoint = std::make_unique<pretrained::Checkpoint>();
    MOE_RETURN_IF_ERROR(checkpoint->Open(pretrained::FolderOf(path)));
    return checkpoint;
  });
}

absl::Status CheckModelConfig(const std::filesystem::path& folder) {
  return CatchFailures(
      [&] { return pretrained::Checkpoint().ReadConfig(folder); });
}

absl::StatusOr<std::set<std::string>> ShardsOfLayer(
    const std::filesystem::path& folder, std::optional<int64_t> index) {
  return CatchFailures([&]() -> absl::StatusOr<std::set<std::string>> {
    pretrained::Checkpoint checkpoint;
    MOE_RETURN_IF_ERROR(checkpoint.Open(folder));
    return checkpoint.ShardsOfLayer(
        index.value_or(checkpoint.Layers().front()));
  });
}

std::vector<std::filesystem::path> FilesOfModel(
    const std::filesystem::path& path) {
  if (GgufReader::Recognizes(path)) return GgufReader::Parts(path);
  if (!pretrained::IsCheckpoint(path)) return {path};
  const std::filesystem::path folder = pretrained::FolderOf(path);
  std::vector<std::filesystem::path> files = {folder / pretrained::kConfig};
  for (const std::string& name : pretrained::Shards::Files(folder))
    files.push_back(folder / name);
  return files;
}

}  // namespace moe

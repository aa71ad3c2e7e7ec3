#include "moe/pretrained/shards.h"

#include <algorithm>
#include <filesystem>
#include <iterator>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <system_error>
#include <vector>

#include "absl/strings/match.h"
#include "moe/base/status.h"
#include "moe/config/json.h"
#include "moe/io/input_file.h"
#include "moe/pretrained/packed_file.h"

namespace moe::pretrained {
namespace {

namespace fs = std::filesystem;

constexpr char kSingleFile[] = "model.safetensors";
constexpr char kIndex[] = "model.safetensors.index.json";

bool IsShard(std::string_view name) {
  return absl::StartsWith(name, "model") &&
         absl::EndsWith(name, ".safetensors");
}

// What download programs call a file that they are still writing.
bool IsPartial(std::string_view name) {
  return absl::EndsWith(name, ".incomplete") || absl::EndsWith(name, ".part") ||
         absl::EndsWith(name, ".crdownload");
}

// An index comes from a stranger, and must not lead out of the folder.
bool StaysInFolder(const std::string& name) {
  const fs::path path = name;
  return path.is_relative() && path.has_filename() &&
         std::ranges::count(path, fs::path("..")) == 0 &&
         !absl::StrContains(name, '\0');
}

// Looks where the Hugging Face client keeps such files, too.
std::string UnfinishedDownload(const fs::path& folder) {
  for (const fs::path& place : {folder, folder / ".cache/huggingface/download",
                                folder / "../../blobs"}) {
    for (const std::string& name : ListFolder(place)) {
      if (IsPartial(name)) {
        return absl::StrCat("; there is an unfinished download, ",
                            (place / name).lexically_normal().string());
      }
    }
  }
  return "";
}

}  // namespace

std::vector<std::string> ListFolder(const fs::path& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; entry != end;
       entry.increment(error)) {
    names.push_back(entry->path().filename());
  }
  std::ranges::sort(names);
  return names;
}

absl::StatusOr<std::unique_ptr<Shards>> Shards::Open(const fs::path& folder) {
  auto shards = std::make_unique<Shards>(folder);
  const std::vector<std::string> files = ListFolder(folder);
  std::vector<std::string> loose = files;
  std::erase_if(loose, [](const std::string& name) { return !IsShard(name); });
  // In transformers' order of preference.
  if (std::ranges::binary_search(files, kSingleFile)) {
    MOE_RETURN_IF_ERROR(shards->ListTensors({kSingleFile}));
    MOE_ASSIGN_OR_RETURN(shards->packed_file_,
                         PackedFileOf(*shards->Reader(kSingleFile)));
    if (const std::optional<std::string>& packed = shards->packed_file_) {
      MOE_RETURN_IF_ERROR(shards->Reader(*packed).status());
      MOE_RETURN_IF_ERROR(shards->ListTensors({*packed}));
    }
  } else if (std::ranges::binary_search(files, kIndex)) {
    MOE_RETURN_IF_ERROR(shards->ReadIndex(folder / kIndex));
  } else if (!loose.empty()) {
    shards->doubt_ =
        absl::StrCat("; with no ", kIndex, ", a shard may be missing");
    MOE_RETURN_IF_ERROR(shards->ListTensors(loose));
  } else {
    return shards->ExplainNoWeights(files);
  }
  return shards;
}

std::set<std::string> Shards::Files(const fs::path& folder) {
  std::set<std::string> files = {kSingleFile, kIndex};
  Shards indexed(folder);
  if (indexed.ReadIndex(folder / kIndex).ok()) {
    for (const auto& [tensor, shard] : indexed.shard_of_) files.insert(shard);
    return files;
  }
  const std::vector<std::string> names = ListFolder(folder);
  const auto packed = PackedFileOf(folder / kSingleFile).value_or(std::nullopt);
  if (packed) files.insert(*packed);
  if (std::ranges::binary_search(names, kSingleFile)) return files;
  std::ranges::copy_if(names, std::inserter(files, files.end()), IsShard);
  return files;
}

absl::Status Shards::ReadIndex(const fs::path& path) {
  MOE_RETURN_IF_ERROR(RefuseLfsPointer(path));
  MOE_ASSIGN_OR_RETURN(const Json::Value index, ReadJsonFile(path));
  if (!index.isObject() || !index["weight_map"].isObject()) {
    return Invalid(path.string(), ": has no weight_map");
  }
  const Json::Value& map = index["weight_map"];
  for (auto entry = map.begin(); entry != map.end(); ++entry) {
    if (!entry->isString() || !StaysInFolder(entry->asString())) {
      return Invalid(path.string(), ": the shard of \"", entry.name(), "\" is ",
                     Excerpt(*entry), ", not a file in this folder");
    }
    // One spelling, or each would open the shard again.
    shard_of_[entry.name()] = fs::path(entry->asString()).lexically_normal();
  }
  return absl::OkStatus();
}

// A shard that does not open matters only if something is then missing.
absl::Status Shards::ListTensors(const std::vector<std::string>& shards) {
  absl::Status broken;
  for (const std::string& shard : shards) {
    const absl::StatusOr<SafetensorsReader>& reader = Reader(shard);
    broken.Update(reader.status());
    if (!reader.ok()) continue;
    for (const auto& [name, tensor] : reader->tensors()) {
      const auto [place, added] = shard_of_.emplace(name, shard);
      if (!added)
        return tensor.Error(absl::StrCat("is also in ", place->second));
    }
  }
  if (!broken.ok()) doubt_ = absl::StrCat("; ", broken.message());
  return shard_of_.empty() ? broken : absl::OkStatus();
}

absl::Status Shards::ExplainNoWeights(
    const std::vector<std::string>& files) const {
  for (const std::string& name : files) {
    if (absl::EndsWith(name, ".gguf") ||
        absl::StartsWith(name, "pytorch_model")) {
      return Invalid(folder_.string(), ": the weights are in ", name,
                     ", but only safetensors files can be read");
    }
  }
  return Lacks(absl::StrCat(kSingleFile, " or ", kIndex));
}

std::vector<std::string_view> Shards::Under(std::string_view prefix) const {
  std::vector<std::string_view> names;
  for (auto entry = shard_of_.lower_bound(prefix);
       entry != shard_of_.end() && absl::StartsWith(entry->first, prefix);
       ++entry) {
    names.emplace_back(entry->first);
  }
  return names;
}

const absl::StatusOr<SafetensorsReader>& Shards::Reader(
    const std::string& shard) const {
  const std::lock_guard lock(mutex_);
  const auto [place, added] = readers_.try_emplace(shard);
  if (added) place->second = SafetensorsReader::Open(folder_ / shard);
  return place->second;
}

absl::StatusOr<StoredTensor> Shards::Get(const std::string& name) const {
  const auto found = shard_of_.find(name);
  if (found == shard_of_.end()) {
    const absl::Status lack = Lacks(absl::StrCat("tensor \"", name, "\""));
    return doubt_.empty() ? lack : absl::UnavailableError(lack.message());
  }
  const absl::StatusOr<SafetensorsReader>& reader = Reader(found->second);
  if (reader.ok()) return reader->Get(name);
  std::error_code ignored;
  const absl::Status reason =
      fs::exists(fs::symlink_status(folder_ / found->second, ignored))
          ? reader.status()
          : Lacks(absl::StrCat(found->second, ", the shard that holds \"", name,
                               "\""));
  return absl::UnavailableError(reason.message());
}

absl::StatusOr<std::optional<ParameterSpec>> Shards::Packed(
    const std::string& name) const {
  if (!Has(name) || ShardOf(name) != packed_file_) return std::nullopt;
  MOE_ASSIGN_OR_RETURN(ParameterSpec spec,
                       PackedSpec(*Reader(ShardOf(name)), name));
  if (!spec.format.quantized()) return std::nullopt;
  return spec;
}

absl::Status Shards::Lacks(std::string_view what) const {
  return absl::NotFoundError(absl::StrCat(folder_.string(), ": has no ", what,
                                          doubt_, UnfinishedDownload(folder_)));
}

}  // namespace moe::pretrained

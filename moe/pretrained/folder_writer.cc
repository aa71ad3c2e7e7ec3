#include "moe/pretrained/folder_writer.h"

#include <algorithm>
#include <filesystem>
#include <memory>
#include <string>
#include <system_error>
#include <vector>

#include "moe/base/status.h"
#include "moe/io/output_file.h"
#include "moe/pretrained/packed_file.h"
#include "moe/pretrained/shards.h"

namespace moe {
namespace {

namespace fs = std::filesystem;

constexpr char kModel[] = "model.safetensors";

bool HoldsWeights(const std::string& name) {
  return name.starts_with("pytorch_model") ||
         (name.starts_with("model") && name.find(".safetensors") != name.npos);
}

}  // namespace

absl::StatusOr<std::unique_ptr<FolderWriter>> FolderWriter::Begin(
    const fs::path& folder) {
  auto writer = std::make_unique<FolderWriter>(folder);
  MOE_RETURN_IF_ERROR(writer->Prepare());
  return writer;
}

absl::Status FolderWriter::Prepare() {
  const std::vector<std::string> names = pretrained::ListFolder(folder_);
  for (const std::string& name : names) {
    if (!HoldsWeights(name)) continue;
    MOE_ASSIGN_OR_RETURN(old_packed_file_, PackedFileOf(folder_ / name));
    if (old_packed_file_) continue;
    return Invalid(folder_.string(), " holds another model in ", name,
                   ", which would be lost; choose another folder");
  }
  packed_file_ = "packed.safetensors";
  for (int i = 2; std::ranges::binary_search(names, packed_file_); ++i)
    packed_file_ = absl::StrCat("packed-", i, ".safetensors");
  std::error_code error;
  created_ = fs::create_directories(folder_, error);
  if (const fs::path staging = TemporaryBeside(folder_ / kModel);
      !error && fs::create_directory(staging, error)) {
    staging_ = staging;
    return absl::OkStatus();
  }
  return absl::ErrnoToStatus(error.value(), folder_.string());
}

FolderWriter::~FolderWriter() {
  std::error_code ignored;
  if (!staging_.empty()) fs::remove_all(staging_, ignored);
  if (created_) fs::remove(folder_, ignored);  // If it is empty.
}

absl::Status FolderWriter::MoveIntoPlace(const std::string& name) const {
  std::error_code error;
  fs::rename(staging_ / name, folder_ / name, error);
  return absl::ErrnoToStatus(error.value(), (folder_ / name).string());
}

absl::Status FolderWriter::Commit(Context& context) {
  SafetensorsWriter writer;
  for (const auto& [name, parameter] : packed_)
    AddPacked(writer, context, name, parameter);
  MOE_RETURN_IF_ERROR(writer.Write(staging_ / packed_file_));
  const std::vector<std::string> names = pretrained::ListFolder(staging_);
  for (const std::string& name : names)
    MOE_RETURN_IF_ERROR(SyncToDisk(staging_ / name));
  for (const std::string& name : names) {
    if (name != kModel) MOE_RETURN_IF_ERROR(MoveIntoPlace(name));
  }
  // Some file systems cannot flush a folder.
  SyncToDisk(folder_).IgnoreError();
  MOE_RETURN_IF_ERROR(MoveIntoPlace(kModel));
  SyncToDisk(folder_).IgnoreError();
  std::error_code ignored;
  if (old_packed_file_ && old_packed_file_ != packed_file_)
    fs::remove(folder_ / *old_packed_file_, ignored);
  return absl::OkStatus();
}

}  // namespace moe

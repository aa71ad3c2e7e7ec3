// Writes a model's folder with packed weights, whole or not at all. The new
// packed file takes a name of its own, so until model.safetensors is replaced,
// which comes last, the folder holds the earlier model.

#ifndef MOE_PRETRAINED_FOLDER_WRITER_H_
#define MOE_PRETRAINED_FOLDER_WRITER_H_

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "moe/base/context.h"
#include "moe/io/stored_layer.h"

namespace moe {

class FolderWriter {
 public:
  // Refuses a folder that holds a model of another kind.
  static absl::StatusOr<std::unique_ptr<FolderWriter>> Begin(
      const std::filesystem::path& folder);

  explicit FolderWriter(std::filesystem::path folder)
      : folder_(std::move(folder)) {}
  FolderWriter(const FolderWriter&) = delete;
  FolderWriter& operator=(const FolderWriter&) = delete;
  // Removes what was not committed.
  ~FolderWriter();

  // The caller writes the other files here. Among them is model.safetensors,
  // whose metadata has packed_file() under kPackedFileKey.
  const std::filesystem::path& staging() const { return staging_; }
  const std::string& packed_file() const { return packed_file_; }

  // As AddPacked. The parameter is read by Commit.
  void Add(std::string name, StoredParameter parameter) {
    packed_.emplace_back(std::move(name), std::move(parameter));
  }

  absl::Status Commit(Context& context);

 private:
  absl::Status Prepare();
  absl::Status MoveIntoPlace(const std::string& name) const;

  std::filesystem::path folder_;
  std::filesystem::path staging_;
  bool created_ = false;
  std::string packed_file_;
  std::optional<std::string> old_packed_file_;
  std::vector<std::pair<std::string, StoredParameter>> packed_;
};

}  // namespace moe

#endif  // MOE_PRETRAINED_FOLDER_WRITER_H_

// The tensors of a Hugging Face folder, in one file or in several. A shard is
// opened when one of its tensors is first asked for, so the others need not be
// there. Safe from many threads.

#ifndef MOE_PRETRAINED_SHARDS_H_
#define MOE_PRETRAINED_SHARDS_H_

#include <filesystem>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "moe/io/safetensors_reader.h"
#include "moe/parameters/parameter.h"

namespace moe::pretrained {

class Shards {
 public:
  static absl::StatusOr<std::unique_ptr<Shards>> Open(
      const std::filesystem::path& folder);

  // The files that Open would read, and those that it would read if they were
  // there. They are relative to the folder.
  static std::set<std::string> Files(const std::filesystem::path& folder);

  explicit Shards(std::filesystem::path folder) : folder_(std::move(folder)) {}

  bool Has(std::string_view name) const { return shard_of_.contains(name); }
  // The file that holds one of those.
  const std::string& ShardOf(std::string_view name) const {
    return shard_of_.find(name)->second;
  }
  // The names that start with `prefix`, sorted.
  std::vector<std::string_view> Under(std::string_view prefix) const;

  // An error names the tensor or its shard. It has the code kUnavailable if a
  // shard is, or may be, absent or broken.
  absl::StatusOr<StoredTensor> Get(const std::string& name) const;

  // If the tensor is in moekit's packed file and quantised, what it stands for.
  absl::StatusOr<std::optional<ParameterSpec>> Packed(
      const std::string& name) const;

  // Says that the folder `lacks` something, and why it may.
  absl::Status Lacks(std::string_view what) const;

 private:
  absl::Status ReadIndex(const std::filesystem::path& path);
  absl::Status ListTensors(const std::vector<std::string>& shards);
  absl::Status ExplainNoWeights(const std::vector<std::string>& files) const;
  const absl::StatusOr<SafetensorsReader>& Reader(
      const std::string& shard) const;

  std::filesystem::path folder_;
  SafetensorsReader::ByName<std::string> shard_of_;
  std::optional<std::string> packed_file_;
  std::string doubt_;  // Why that list may be incomplete.
  mutable std::mutex mutex_;
  mutable std::map<std::string, absl::StatusOr<SafetensorsReader>> readers_;
};

// The names in a folder, sorted; none if it cannot be read.
std::vector<std::string> ListFolder(const std::filesystem::path& folder);

}  // namespace moe::pretrained

#endif  // MOE_PRETRAINED_SHARDS_H_

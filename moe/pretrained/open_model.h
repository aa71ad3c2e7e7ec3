// Opens the MoE layers of a model, reading headers alone:
//
//   MOE_ASSIGN_OR_RETURN(const auto model, OpenModel("Qwen3-30B-A3B"));
//   MOE_ASSIGN_OR_RETURN(const StoredLayer stored, model->Layer(0));
//   MOE_ASSIGN_OR_RETURN(const MoELayer layer, stored.Load());

#ifndef MOE_PRETRAINED_OPEN_MODEL_H_
#define MOE_PRETRAINED_OPEN_MODEL_H_

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "moe/io/stored_layer.h"

namespace moe {

// `path` is a file of moekit's own, a GGUF file or any of its parts, a Hugging
// Face folder or its config.json, its index or one of its shards, or a model's
// folder in the Hugging Face cache.
absl::StatusOr<std::unique_ptr<StoredModel>> OpenModel(
    const std::filesystem::path& path);

// For fetching a Hugging Face folder in steps. The first reads config.json
// alone, and refuses a family or a way of quantising that cannot be opened.
absl::Status CheckModelConfig(const std::filesystem::path& folder);
// The second also reads the index, and names the shards that a layer needs; by
// default the first MoE layer.
absl::StatusOr<std::set<std::string>> ShardsOfLayer(
    const std::filesystem::path& folder, std::optional<int64_t> index);

// The files that opening `path` may read, some of which need not exist.
std::vector<std::filesystem::path> FilesOfModel(
    const std::filesystem::path& path);

}  // namespace moe

#endif  // MOE_PRETRAINED_OPEN_MODEL_H_

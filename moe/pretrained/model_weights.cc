#include "moe/pretrained/model_weights.h"

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "moe/base/status.h"
#include "moe/pretrained/open_model.h"
#include "moe/pretrained/packed_file.h"
#include "moe/pretrained/published_model.h"

namespace moe {

RoutedExperts RoutedExperts::Of(const StoredLayer& layer, std::string block,
                                std::vector<std::string> tensors) {
  RoutedExperts experts{.block = std::move(block),
                        .tensors = std::move(tensors)};
  for (const StoredParameter& parameter : layer.parameters) {
    if (parameter.spec.per_expert &&
        parameter.spec.name.starts_with("experts."))
      experts.parameters.push_back(parameter);
  }
  return experts;
}

absl::StatusOr<std::unique_ptr<ModelWeights>> ModelWeights::Open(
    const std::filesystem::path& path) {
  // These open whatever their family, as their host was able to save them.
  MOE_ASSIGN_OR_RETURN(const std::optional<std::string> packed,
                       PackedFileOf(path));
  if (packed) return OpenPackedFile(path.parent_path() / *packed);
  MOE_ASSIGN_OR_RETURN(std::unique_ptr<StoredModel> model, OpenModel(path));
  if (dynamic_cast<pretrained::PublishedModel*>(model.get()) == nullptr)
    return Invalid(path.string(), ": holds only MoE layers, not a whole model");
  return std::unique_ptr<ModelWeights>(
      static_cast<pretrained::PublishedModel*>(model.release()));
}

}  // namespace moe

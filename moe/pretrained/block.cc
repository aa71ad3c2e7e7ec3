#include "moe/pretrained/block.h"

#include <span>
#include <string>
#include <string_view>

#include "absl/strings/strip.h"
#include "moe/base/status.h"

namespace moe::pretrained {

std::string Block::FullName(std::string_view name) const {
  const bool beside = absl::ConsumePrefix(&name, "../");
  return absl::StrCat(place_.layer, beside ? "" : place_.block, name);
}

std::string Block::FirstOf(std::span<const std::string> names) const {
  for (const std::string& name : names) {
    if (Has(name)) return name;
  }
  return names.front();
}

absl::StatusOr<StoredTensor> Block::Take(std::string_view name) {
  return shards_.Get(*taken_.insert(FullName(name)).first);
}

std::set<std::string> Block::ShardsUnder(std::string_view prefix) const {
  std::set<std::string> files;
  for (const std::string_view name : shards_.Under(FullName(prefix)))
    files.insert(shards_.ShardOf(name));
  return files;
}

absl::Status Block::CheckAllTaken(std::string_view prefix,
                                  std::string_view family) const {
  for (const std::string_view name : shards_.Under(FullName(prefix))) {
    if (taken_.contains(name)) continue;
    MOE_ASSIGN_OR_RETURN(const StoredTensor tensor,
                         shards_.Get(std::string(name)));
    // A model with no shared experts may store them with a width of 0.
    if (tensor.bytes == 0) continue;
    return tensor.Error(
        absl::StrCat("is in the MoE block, but a ", family,
                     " layer with this config has no use for it"));
  }
  return absl::OkStatus();
}

}  // namespace moe::pretrained

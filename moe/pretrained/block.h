// The tensors of one MoE block. It remembers which were taken, so that one that
// nothing understood cannot go unnoticed.

#ifndef MOE_PRETRAINED_BLOCK_H_
#define MOE_PRETRAINED_BLOCK_H_

#include <functional>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "moe/io/safetensors_reader.h"
#include "moe/pretrained/shards.h"

namespace moe::pretrained {

// Such as "model.layers.3." and "mlp.".
struct BlockPlace {
  std::string layer;
  std::string block;
};

// Names follow the block's prefix or, after "../", the layer's.
class Block {
 public:
  Block(const Shards& shards, BlockPlace place)
      : shards_(shards), place_(std::move(place)) {}

  std::string FullName(std::string_view name) const;
  bool Has(std::string_view name) const { return shards_.Has(FullName(name)); }
  bool HasAnyUnder(std::string_view prefix) const {
    return !shards_.Under(FullName(prefix)).empty();
  }

  // The first of `names` that is there, or else the first.
  std::string FirstOf(std::span<const std::string> names) const;

  absl::StatusOr<StoredTensor> Take(std::string_view name);
  // For a tensor, if it is there, that has no bearing on the result.
  void Ignore(std::string_view name) { taken_.insert(FullName(name)); }

  bool WasTaken(std::string_view full_name) const {
    return taken_.contains(full_name);
  }

  // The full names of those that were taken or ignored, sorted.
  std::vector<std::string> Taken() const {
    return {taken_.begin(), taken_.end()};
  }

  // As Shards::Packed.
  absl::StatusOr<std::optional<ParameterSpec>> Packed(
      std::string_view name) const {
    return shards_.Packed(FullName(name));
  }

  // The files that hold the tensors under `prefix`.
  std::set<std::string> ShardsUnder(std::string_view prefix) const;

  // An error that names a tensor under `prefix` that was not taken.
  absl::Status CheckAllTaken(std::string_view prefix,
                             std::string_view family) const;

  const BlockPlace& place() const { return place_; }

 private:
  const Shards& shards_;
  BlockPlace place_;
  std::set<std::string, std::less<>> taken_;
};

}  // namespace moe::pretrained

#endif  // MOE_PRETRAINED_BLOCK_H_

// Where a stack of matrices lies: an address for each expert, in main memory
// that is owned, borrowed, or mapped from a file. It knows nothing of what the
// bytes mean.

#ifndef MOE_WEIGHTS_STORAGE_H_
#define MOE_WEIGHTS_STORAGE_H_

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "moe/base/buffer.h"

namespace moe {

// Learns which experts a product will read, before it starts.
class Pager {
 public:
  virtual ~Pager() = default;

  // Expert g is read if offsets[g] < offsets[g + 1]. An error fails the call.
  // Calls on several threads may overlap.
  virtual absl::Status Prepare(std::span<const int64_t> offsets) const = 0;
};

class Storage {
 public:
  Storage() = default;

  // Uninitialised.
  static Storage Allocate(int64_t groups, int64_t group_bytes);

  // The memory must outlast every use. The pager, if any, is kept as long.
  static Storage Borrow(const void* first, int64_t group_stride_bytes);
  static Storage Borrow(std::vector<const void*> groups,
                        std::shared_ptr<const Pager> pager = nullptr);

  // `group_bytes` from each of `offsets`. The system reads the experts of a
  // plan ahead, and may drop them again when it runs short of memory.
  static absl::StatusOr<Storage> Map(const std::filesystem::path& path,
                                     std::span<const int64_t> offsets,
                                     int64_t group_bytes);

  bool owned() const { return owned_.bytes() > 0; }
  // Whether it has an address for each of so many groups, aligned to a word.
  bool HasWordsFor(int64_t groups) const;

  const std::byte* Group(int64_t group) const {
    return groups_.empty() ? first_ + group * stride_
                           : static_cast<const std::byte*>(groups_[group]);
  }
  // Only if it is owned.
  std::byte* MutableGroup(int64_t group) const {
    return owned_.As<std::byte>() + group * stride_;
  }

  absl::Status Prepare(std::span<const int64_t> offsets) const {
    return pager_ == nullptr ? absl::OkStatus() : pager_->Prepare(offsets);
  }

 private:
  // Evenly spaced groups need no list.
  const std::byte* first_ = nullptr;
  int64_t stride_ = 0;
  std::vector<const void*> groups_;
  Buffer owned_;
  std::shared_ptr<const Pager> pager_;
};

}  // namespace moe

#endif  // MOE_WEIGHTS_STORAGE_H_

// Where a stack of matrices lies: an address for each expert, in main memory
// that is owned, borrowed, or paged from a file. It knows nothing of what the
// bytes mean.

#ifndef MOE_WEIGHTS_STORAGE_H_
#define MOE_WEIGHTS_STORAGE_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "moe/base/buffer.h"
#include "moe/base/context.h"

namespace moe {

// Groups that have an address only while they are in use.
class Pager {
 public:
  virtual ~Pager() = default;

  // Calls use(first, end) for rising ranges that cover each group g with
  // offsets[g] < offsets[g + 1]. During a call, those of its range are in
  // memory. Any number of threads may do this at once.
  virtual absl::Status ForEachWave(
      Context& context, std::span<const int64_t> offsets,
      absl::FunctionRef<void(int64_t first, int64_t end)> use) = 0;

  virtual const std::byte* Group(int64_t group) const = 0;
  virtual bool Resident(int64_t group) const = 0;
};

class Storage {
 public:
  Storage() = default;

  // Uninitialised.
  static Storage Allocate(int64_t groups, int64_t group_bytes);

  // The memory must outlast every use.
  static Storage Borrow(const void* first, int64_t group_stride_bytes);
  static Storage Borrow(std::vector<const void*> groups);

  static Storage Page(std::unique_ptr<Pager> pager);

  bool owned() const { return owned_.bytes() > 0; }
  // Null unless it is paged.
  Pager* pager() const { return pager_.get(); }
  // Whether it has an address for each of so many groups, aligned to a word.
  bool HasWordsFor(int64_t groups) const;

  const std::byte* Group(int64_t group) const {
    if (pager_ != nullptr) return pager_->Group(group);
    return groups_.empty() ? first_ + group * stride_
                           : static_cast<const std::byte*>(groups_[group]);
  }
  // Only if it is owned.
  std::byte* MutableGroup(int64_t group) const {
    return owned_.As<std::byte>() + group * stride_;
  }

 private:
  // Evenly spaced groups need no list.
  const std::byte* first_ = nullptr;
  int64_t stride_ = 0;
  std::vector<const void*> groups_;
  Buffer owned_;
  std::unique_ptr<Pager> pager_;
};

}  // namespace moe

#endif  // MOE_WEIGHTS_STORAGE_H_

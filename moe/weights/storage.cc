#include "moe/weights/storage.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

namespace moe {

Storage Storage::Allocate(int64_t groups, int64_t group_bytes) {
  Buffer owned(groups * group_bytes);
  Storage storage = Borrow(owned.As<void>(), group_bytes);
  storage.owned_ = std::move(owned);
  return storage;
}

Storage Storage::Borrow(const void* first, int64_t group_stride_bytes) {
  Storage storage;
  storage.first_ = static_cast<const std::byte*>(first);
  storage.stride_ = group_stride_bytes;
  return storage;
}

Storage Storage::Borrow(std::vector<const void*> groups) {
  Storage storage;
  storage.groups_ = std::move(groups);
  return storage;
}

Storage Storage::Page(std::unique_ptr<Pager> pager) {
  Storage storage;
  storage.pager_ = std::move(pager);
  return storage;
}

bool Storage::HasWordsFor(int64_t groups) const {
  const auto usable = [](const void* address) {
    return address != nullptr &&
           reinterpret_cast<uintptr_t>(address) % sizeof(uint32_t) == 0;
  };
  if (groups_.empty()) return usable(first_) && stride_ % sizeof(uint32_t) == 0;
  return std::ssize(groups_) == groups && std::ranges::all_of(groups_, usable);
}

}  // namespace moe

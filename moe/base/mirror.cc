#include "moe/base/mirror.h"

#include <cstdint>
#include <mutex>

namespace moe {

Mirror::Mirror(int64_t bytes, Device* device, void* borrowed)
    : bytes_(bytes), device_(device) {
  const bool remote =
      borrowed != nullptr && device != nullptr && device->Holds(borrowed);
  (remote ? remote_ : host_).memory = borrowed;
}

void* Mirror::On(Side side, Use use) {
  const std::lock_guard lock(mutex_);
  Copy& copy = CopyOn(side);
  Copy& other = CopyOn(side == Side::kHost ? Side::kDevice : Side::kHost);
  if (copy.memory == nullptr) {
    copy.owned = Buffer(bytes_, side == Side::kHost ? nullptr : device_);
    copy.memory = copy.owned.As<void>();
  }
  if (!copy.current && other.current && use != Use::kOverwrite) {
    device_->Transfer(other.memory, copy.memory, bytes_);
  }
  copy.current = true;
  if (use != Use::kRead) other.current = false;
  return copy.memory;
}

void Mirror::Settle() {
  for (const Side side : {Side::kHost, Side::kDevice}) {
    if (Borrows(side)) On(side, Use::kUpdate);
  }
}

}  // namespace moe

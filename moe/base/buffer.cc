#include "moe/base/buffer.h"

#include <cstdint>
#include <new>

#include "moe/base/device.h"
#include "moe/base/memory.h"
#include "moe/base/system.h"

namespace moe {
namespace {

constexpr std::align_val_t kAlignment{kCacheLine};

void* AllocateOnHost(int64_t bytes) {
  if (bytes < kHugePage) return operator new(bytes, kAlignment);
  const bool fits =
      bytes < kLeastCheckedBytes || bytes <= FreeMemory::Physical().bytes;
  void* memory = fits ? MapHugePages(bytes) : nullptr;
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}

}  // namespace

Buffer::Buffer(int64_t bytes)
    : memory_(AllocateOnHost(bytes), Release{bytes}) {}

Buffer::Buffer(int64_t bytes, Device* device) {
  if (device == nullptr) {
    *this = Buffer(bytes);
  } else if (bytes > 0) {
    memory_ = {device->Allocate(bytes), Release{bytes, device}};
  }
}

void Buffer::Release::operator()(void* memory) const {
  if (device != nullptr) {
    device->Free(memory);
  } else if (bytes < kHugePage) {
    operator delete(memory, kAlignment);
  } else {
    UnmapHugePages(memory, bytes);
  }
}

}  // namespace moe

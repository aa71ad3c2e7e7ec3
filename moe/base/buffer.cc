#include "moe/base/buffer.h"

#include <sys/mman.h>

#include <cstdint>
#include <new>

#include "moe/base/device.h"
#include "moe/base/tensor.h"

namespace moe {
namespace {

constexpr int64_t kPage = 64 << 10;  // The largest base page in use.
constexpr int64_t kHugePage = 2 << 20;
constexpr std::align_val_t kAlignment{kCacheLine};

// Maps a huge page too much, then trims both ends to an aligned range.
void* MapAligned(int64_t bytes) {
  void* mapped = mmap(nullptr, bytes + kHugePage, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) throw std::bad_alloc();
  const auto address = reinterpret_cast<intptr_t>(mapped);
  const int64_t lead = RoundUp(address, kHugePage) - address;
  char* start = static_cast<char*>(mapped) + lead;
  if (lead > 0) munmap(mapped, lead);
  munmap(start + bytes, kHugePage - lead);
  madvise(start, bytes, MADV_HUGEPAGE);
  return start;
}

}  // namespace

Buffer::Buffer(int64_t bytes)
    : memory_(bytes < kHugePage ? operator new(bytes, kAlignment)
                                : MapAligned(RoundUp(bytes, kPage)),
              Release{bytes}) {}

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
    munmap(memory, RoundUp(bytes, kPage));
  }
}

}  // namespace moe

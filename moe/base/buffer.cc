#include "moe/base/buffer.h"

#include <sys/mman.h>

#include <cstdint>
#include <map>
#include <mutex>
#include <new>

#include "absl/base/no_destructor.h"
#include "moe/base/device.h"
#include "moe/base/memory.h"
#include "moe/base/tensor.h"

namespace moe {
namespace {

constexpr int64_t kPage = 64 << 10;  // The largest base page in use.
constexpr int64_t kHugePage = 2 << 20;
constexpr std::align_val_t kAlignment{kCacheLine};

// The system counts memory as free until it is touched, and so would promise it
// to any number of buffers. This keeps track of what it has promised.
class Promises {
 public:
  static Promises& Global() {
    static absl::NoDestructor<Promises> promises;
    return *promises;
  }

  // Returns false if there is no room for this range beside the others.
  bool Add(char* start, int64_t bytes) {
    const int64_t left = FreeMemory::Physical().bytes - bytes;
    const std::lock_guard lock(mutex_);
    int64_t promised = 0;
    for (const auto& range : ranges_) promised += range.second;
    if (promised > left && Untouched() > left) return false;
    ranges_.emplace(start, bytes);
    return true;
  }

  void Remove(char* start) {
    const std::lock_guard lock(mutex_);
    ranges_.erase(start);
  }

 private:
  // Estimated from a few pages of each range.
  int64_t Untouched() const {
    constexpr int64_t kSamples = 16;
    int64_t untouched = 0;
    for (const auto& [start, bytes] : ranges_) {
      const int64_t part = bytes / kSamples;
      for (int64_t i = 0; i < kSamples; ++i) {
        unsigned char resident = 1;
        mincore(start + RoundUp(i * part + part / 2, kPage), 1, &resident);
        if ((resident & 1) == 0) untouched += part;
      }
    }
    return untouched;
  }

  std::mutex mutex_;
  std::map<char*, int64_t> ranges_;
};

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
  if (bytes >= kLeastCheckedBytes && !Promises::Global().Add(start, bytes)) {
    munmap(start, bytes);
    throw std::bad_alloc();
  }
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
    const int64_t mapped = RoundUp(bytes, kPage);
    if (mapped >= kLeastCheckedBytes)
      Promises::Global().Remove(static_cast<char*>(memory));
    munmap(memory, mapped);
  }
}

}  // namespace moe

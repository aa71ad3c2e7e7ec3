#include "tests/layer/allocation_count.h"

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <new>

namespace {

std::atomic<int64_t> count = 0;

}  // namespace

int64_t moe::kit::AllocationCount() { return count; }

// The standard library builds its other forms on these. A sanitizer does not,
// and GoogleTest uses the nothrow one.
void* operator new(size_t bytes, std::align_val_t alignment) {
  ++count;
  void* memory = nullptr;
  const size_t boundary =
      std::max(static_cast<size_t>(alignment), alignof(std::max_align_t));
  if (posix_memalign(&memory, boundary, bytes) != 0) throw std::bad_alloc();
  return memory;
}
void* operator new(size_t bytes) {
  return operator new(bytes, std::align_val_t{1});
}
void* operator new(size_t size, const std::nothrow_t& /*tag*/) noexcept {
  return operator new(size);
}

void operator delete(void* memory) noexcept { free(memory); }
void operator delete(void* memory, size_t) noexcept { free(memory); }
void operator delete(void* memory, std::align_val_t) noexcept { free(memory); }
void operator delete(void* memory, size_t, std::align_val_t) noexcept {
  free(memory);
}

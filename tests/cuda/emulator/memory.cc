#include "tests/cuda/emulator/memory.h"

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstring>
#include <map>
#include <memory>
#include <set>
#include <utility>

#include "absl/base/no_destructor.h"
#include "tests/cuda/emulator/block.h"

namespace moe::emulator {
namespace {

constexpr size_t kAlignment = 256;  // As cudaMalloc's, and the size of a guard.
// A larger allocation is only there to fill the GPU, and costs nothing
// untouched.
constexpr size_t kMostBytesOfNan = 16 << 20;

// Changing the protection costs as much for a huge page as for a small one.
constexpr size_t kHugePage = 2 << 20;

std::byte* Reserve() {
  size_t bytes = kCapacity + kHugePage;
  void* base = mmap(nullptr, bytes, PROT_NONE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  Require(base != MAP_FAILED, "no address space for the GPU's memory");
  std::align(kHugePage, kCapacity, base, bytes);
  madvise(base, kCapacity, MADV_HUGEPAGE);
  return static_cast<std::byte*>(base);
}

std::byte* Base() {
  static std::byte* const base = Reserve();
  return base;
}

// The size of each, by offset.
std::map<size_t, size_t>& Allocations() {
  static absl::NoDestructor<std::map<size_t, size_t>> allocations;
  return *allocations;
}

std::set<std::pair<uintptr_t, size_t>>& Adopted() {
  static absl::NoDestructor<std::set<std::pair<uintptr_t, size_t>>> adopted;
  return *adopted;
}

// With its guard.
size_t Footprint(size_t bytes) {
  return (bytes + 2 * kAlignment - 1) / kAlignment * kAlignment;
}

// As far as the last allocation.
void Protect(int protection) {
  if (Allocations().empty()) return;
  const auto& [offset, size] = *Allocations().rbegin();
  mprotect(Base(), (offset + size + kHugePage - 1) / kHugePage * kHugePage,
           protection);
}

}  // namespace

void* Allocate(size_t bytes) {
  if (bytes > kCapacity) return nullptr;
  size_t start = kAlignment;
  for (const auto& [offset, size] : Allocations()) {
    if (start + Footprint(bytes) <= offset) break;
    start = offset + Footprint(size);
  }
  if (start + Footprint(bytes) > kCapacity) return nullptr;
  Allocations()[start] = bytes;
  std::byte* memory = Base() + start;
  __asan_poison_memory_region(memory - kAlignment,
                              kAlignment + Footprint(bytes));
  __asan_unpoison_memory_region(memory, bytes);
  const Access access;
  std::memset(memory, 0xFF, bytes <= kMostBytesOfNan ? bytes : 0);
  return memory;
}

bool Free(void* memory) {
  const auto found =
      Allocations().find(static_cast<std::byte*>(memory) - Base());
  if (found == Allocations().end()) return false;
  __asan_poison_memory_region(memory, found->second);
  Allocations().erase(found);
  return true;
}

size_t FreeBytes() {
  size_t left = kCapacity - kAlignment;
  for (const auto& [offset, size] : Allocations()) left -= Footprint(size);
  return left;
}

void Adopt(const void* memory, size_t bytes) {
  Adopted().emplace(reinterpret_cast<uintptr_t>(memory), bytes);
}

void Disown() { Adopted().clear(); }

bool IsDeviceAddress(const void* address) {
  for (const auto& [start, bytes] : Adopted()) {
    if (reinterpret_cast<uintptr_t>(address) - start < bytes) return true;
  }
  return reinterpret_cast<uintptr_t>(address) -
             reinterpret_cast<uintptr_t>(Base()) <
         kCapacity;
}

Access::Access() { Protect(PROT_READ | PROT_WRITE); }
Access::~Access() { Protect(PROT_NONE); }

void RequireNoHostAddress(const void* argument, size_t bytes) {
  // Two small integers can look like an address below this.
  constexpr uintptr_t kLowest = uintptr_t{0x5000} << 32;
  for (size_t i = 0; i + sizeof(void*) <= bytes; i += sizeof(void*)) {
    std::byte* word = nullptr;
    std::memcpy(static_cast<void*>(&word),
                static_cast<const std::byte*>(argument) + i, sizeof word);
    const auto address = reinterpret_cast<uintptr_t>(word);
    if (address < kLowest || IsDeviceAddress(word)) continue;
    const bool mapped = msync(word - address % getpagesize(), 1, MS_ASYNC) == 0;
    Require(!mapped, "a kernel was given an address in main memory");
  }
}

}  // namespace moe::emulator

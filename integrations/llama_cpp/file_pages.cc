#include "integrations/llama_cpp/file_pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cinttypes>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <memory>
#include <string_view>

namespace moe::ggml {

void DropFilePages(const void* start, size_t bytes) {
  const uintptr_t page = sysconf(_SC_PAGESIZE);
  const auto address = reinterpret_cast<uintptr_t>(start);
  const uintptr_t first = (address + page - 1) / page * page;
  const uintptr_t end = (address + bytes) / page * page;
  if (first >= end) return;
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> maps(
      std::fopen("/proc/self/maps", "re"), std::fclose);
  uintptr_t low = 0;
  uintptr_t high = 0;
  char access[5] = {};
  while (maps != nullptr &&
         std::fscanf(maps.get(), "%" SCNxPTR "-%" SCNxPTR " %4s%*[^\n]", &low,
                     &high, access) == 3 &&
         low <= first) {
    if (end <= high && std::string_view(access) == "r--s")
      madvise(reinterpret_cast<void*>(first), end - first, MADV_DONTNEED);
  }
}

}  // namespace moe::ggml

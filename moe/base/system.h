// All that the core asks of the operating system. linux.cc implements it, and
// is the one file that a port replaces. Below, `root` holds `proc` and `sys`.

#ifndef MOE_BASE_SYSTEM_H_
#define MOE_BASE_SYSTEM_H_

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string_view>

namespace moe {

// The CPUs in the affinity mask, or the container's quota if that is lower.
int AvailableCpus();

// The tightest CPU quota, rounded up, of this process's control group (v1 or
// v2) and its ancestors.
std::optional<int> CpuQuota(const std::filesystem::path& root = "/");

// How many forks lie between the process that loaded this code and this one.
// No thread but the caller of fork() survives one.
int ForkCount();

struct FreeMemory {
  // The least that the machine, with its swap, and the control groups leave.
  // Cached files count as free.
  static FreeMemory Physical(const std::filesystem::path& root = "/");
  // The same, or what the resource limits leave if that is less. Past those,
  // allocation fails by itself.
  static FreeMemory Now();

  int64_t bytes;
  std::string_view where;  // Such as "on this machine".
};

inline constexpr int64_t kHugePage = 2 << 20;

// Memory that starts at a huge page, and lies on them if the system will have
// it. Null if there is none to be had.
void* MapHugePages(int64_t bytes);
void UnmapHugePages(void* memory, int64_t bytes);

}  // namespace moe

#endif  // MOE_BASE_SYSTEM_H_

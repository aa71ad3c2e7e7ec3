// How many CPUs this process may keep busy.

#ifndef MOE_BASE_CPU_COUNT_H_
#define MOE_BASE_CPU_COUNT_H_

#include <filesystem>
#include <optional>

namespace moe {

// The CPUs in the affinity mask, or the container's quota if that is lower.
int AvailableCpus();

// The tightest CPU quota, rounded up, of this process's control group (v1 or
// v2) and its ancestors. `root` holds `proc` and `sys`.
std::optional<int> CpuQuota(const std::filesystem::path& root = "/");

}  // namespace moe

#endif  // MOE_BASE_CPU_COUNT_H_

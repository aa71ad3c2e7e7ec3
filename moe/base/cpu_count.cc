#include "moe/base/cpu_count.h"

#include <sched.h>

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <optional>
#include <thread>

#include "moe/base/control_groups.h"
#include "moe/base/tensor.h"

namespace moe {
namespace {

// No limit reads "max" in version 2 and -1 in version 1.
std::optional<int> QuotaOfGroup(const std::filesystem::path& group) {
  int64_t quota = 0;
  int64_t period = 0;
  std::ifstream(group / "cpu.max") >> quota >> period;
  std::ifstream(group / "cpu.cfs_quota_us") >> quota;
  std::ifstream(group / "cpu.cfs_period_us") >> period;
  if (quota <= 0 || period <= 0) return std::nullopt;
  return static_cast<int>(CeilDiv(quota, period));
}

int CpusInAffinityMask() {
  cpu_set_t set;
  if (sched_getaffinity(0, sizeof set, &set) == 0) return CPU_COUNT(&set);
  return static_cast<int>(std::thread::hardware_concurrency());
}

}  // namespace

std::optional<int> CpuQuota(const std::filesystem::path& root) {
  std::optional<int> tightest;
  for (const std::filesystem::path& group : ControlGroups(root)) {
    if (const std::optional<int> quota = QuotaOfGroup(group)) {
      tightest = std::min(*quota, tightest.value_or(*quota));
    }
  }
  return tightest;
}

int AvailableCpus() {
  const int cpus = std::max(1, CpusInAffinityMask());
  return std::min(cpus, CpuQuota().value_or(cpus));
}

}  // namespace moe

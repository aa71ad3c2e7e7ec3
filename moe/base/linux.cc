// moe/base/system.h on Linux.

#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/str_split.h"
#include "moe/base/system.h"
#include "moe/base/tensor.h"

namespace moe {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kKibibyte = 1024;
constexpr int64_t kPage = 64 << 10;  // The largest base page in use.
// Stays free for page tables and for what is too small to be checked.
constexpr int64_t kReserve = 32 << 20;

int forks = 0;
[[maybe_unused]] const int kCountsForks =
    pthread_atfork(nullptr, nullptr, [] { ++forks; });

// Where some of a hierarchy of control groups can be seen.
struct GroupMount {
  // `controller` is empty in version 2, which has one hierarchy for all.
  bool Serves(const std::string& controller) const {
    return controller.empty() ? type == "cgroup2"
                              : std::ranges::count(options, controller) > 0;
  }

  fs::path top_group;
  fs::path folder;
  std::string type;
  std::vector<std::string> options;
};

std::vector<GroupMount> GroupMounts(const fs::path& root) {
  std::vector<GroupMount> mounts;
  std::ifstream table(root / "proc/self/mountinfo");
  for (std::string line; std::getline(table, line);) {
    // "id parent device top folder flags [tags...] - type source options"
    const std::vector<std::string_view> fields = absl::StrSplit(line, ' ');
    const auto dash = std::ranges::find(fields, "-");
    std::string top;
    std::string folder;
    if (dash - fields.begin() >= 6 && fields.end() - dash >= 4 &&
        dash[1].starts_with("cgroup") && absl::CUnescape(fields[3], &top) &&
        absl::CUnescape(fields[4], &folder)) {
      mounts.push_back({top, root / fs::path(folder).relative_path(),
                        std::string(dash[1]), absl::StrSplit(dash[3], ',')});
    }
  }
  return mounts;
}

// The folders of this process's control groups and of their visible ancestors.
std::vector<fs::path> ControlGroups(const fs::path& root) {
  const std::vector<GroupMount> mounts = GroupMounts(root);
  std::vector<fs::path> folders;
  std::ifstream memberships(root / "proc/self/cgroup");
  for (std::string line; std::getline(memberships, line);) {
    // "id:controllers:group"
    const std::vector<std::string> fields =
        absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    for (const GroupMount& mount : mounts) {
      const fs::path below =
          fs::path(fields[2]).lexically_relative(mount.top_group);
      if (!mount.Serves(fields[1].substr(0, fields[1].find(','))) ||
          below.empty() || *below.begin() == "..") {
        continue;
      }
      folders.push_back(mount.folder);
      for (const fs::path& name : below) {
        if (name != ".") folders.push_back(folders.back() / name);
      }
    }
  }
  return folders;
}

// No limit reads "max" in version 2 and -1 in version 1.
std::optional<int> QuotaOfGroup(const fs::path& group) {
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

// The number after the word `key`, or with no key the file's first word.
std::optional<int64_t> NumberIn(const fs::path& path,
                                std::string_view key = "") {
  std::ifstream file(path);
  for (std::string word; word != key && file >> word;) {
  }
  int64_t number = 0;
  if (file >> number) return number;
  return std::nullopt;
}

struct GroupFiles {
  const char* limit;  // Holds "max" if there is none.
  const char* usage;
  const char* cached[2];  // Keys of memory.stat.
};

constexpr GroupFiles kMemoryLimits[] = {
    {"memory.max", "memory.current", {"active_file", "inactive_file"}},
    // Past this one the process is not killed, but throttled to a standstill.
    {"memory.high", "memory.current", {"active_file", "inactive_file"}},
    {"memory.limit_in_bytes",
     "memory.usage_in_bytes",
     {"total_active_file", "total_inactive_file"}}};

std::optional<int64_t> LeftByGroup(const fs::path& group,
                                   const GroupFiles& files) {
  const std::optional<int64_t> limit = NumberIn(group / files.limit);
  // Version 1 spells no limit as nearly 2^63.
  if (!limit || *limit > int64_t{1} << 62) return std::nullopt;
  int64_t left = *limit - NumberIn(group / files.usage).value_or(0);
  for (const char* key : files.cached)
    left += NumberIn(group / "memory.stat", key).value_or(0);
  return std::min(left, *limit);
}

std::optional<int64_t> LeftByMachine(const fs::path& root) {
  const fs::path info = root / "proc/meminfo";
  const std::optional<int64_t> available = NumberIn(info, "MemAvailable:");
  if (!available) return std::nullopt;
  return (*available + NumberIn(info, "SwapFree:").value_or(0)) * kKibibyte;
}

std::optional<int64_t> LeftByLimit(int resource, std::string_view used) {
  rlimit limit = {};
  if (getrlimit(resource, &limit) != 0 ||
      limit.rlim_cur > std::numeric_limits<int64_t>::max()) {
    return std::nullopt;
  }
  return static_cast<int64_t>(limit.rlim_cur) -
         NumberIn("/proc/self/status", used).value_or(0) * kKibibyte;
}

void Lower(FreeMemory& least, std::optional<int64_t> left, const char* where) {
  if (!left) return;
  const int64_t bytes = std::max<int64_t>(*left - kReserve, 0);
  if (bytes < least.bytes) least = {bytes, where};
}

}  // namespace

std::optional<int> CpuQuota(const fs::path& root) {
  std::optional<int> tightest;
  for (const fs::path& group : ControlGroups(root)) {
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

int ForkCount() { return forks; }

FreeMemory FreeMemory::Physical(const fs::path& root) {
  FreeMemory least = {std::numeric_limits<int64_t>::max(), "anywhere"};
  Lower(least, LeftByMachine(root), "on this machine");
  for (const fs::path& group : ControlGroups(root)) {
    for (const GroupFiles& files : kMemoryLimits) {
      Lower(least, LeftByGroup(group, files),
            "under the control group's limit");
    }
  }
  return least;
}

FreeMemory FreeMemory::Now() {
  FreeMemory least = Physical();
  Lower(least, LeftByLimit(RLIMIT_AS, "VmSize:"), "under ulimit -v");
  Lower(least, LeftByLimit(RLIMIT_DATA, "VmData:"), "under ulimit -d");
  return least;
}

// Maps a huge page too much, then trims both ends to an aligned range.
void* MapHugePages(int64_t bytes) {
  bytes = RoundUp(bytes, kPage);
  void* mapped = mmap(nullptr, bytes + kHugePage, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) return nullptr;
  const auto address = reinterpret_cast<intptr_t>(mapped);
  const int64_t lead = RoundUp(address, kHugePage) - address;
  char* start = static_cast<char*>(mapped) + lead;
  if (lead > 0) munmap(mapped, lead);
  munmap(start + bytes, kHugePage - lead);
  madvise(start, bytes, MADV_HUGEPAGE);
  return start;
}

void UnmapHugePages(void* memory, int64_t bytes) {
  munmap(memory, RoundUp(bytes, kPage));
}

}  // namespace moe

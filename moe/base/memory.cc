#include "moe/base/memory.h"

#include <sys/resource.h>

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <limits>
#include <optional>
#include <string>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "moe/base/control_groups.h"

namespace moe {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kKibibyte = 1024;
// Stays free for page tables and for what is too small to be checked.
constexpr int64_t kReserve = 2 * kLeastCheckedBytes;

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

constexpr GroupFiles kGroupVersions[] = {
    {"memory.max", "memory.current", {"active_file", "inactive_file"}},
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

absl::Status Exhausted(std::string_view what, std::string_view needs,
                       FreeMemory free) {
  return absl::ResourceExhaustedError(
      absl::StrCat("out of memory: ", what, " needs ", needs, " the ",
                   BytesText(free.bytes), " free ", free.where));
}

}  // namespace

FreeMemory FreeMemory::Physical(const fs::path& root) {
  FreeMemory least = {std::numeric_limits<int64_t>::max(), "anywhere"};
  Lower(least, LeftByMachine(root), "on this machine");
  for (const fs::path& group : ControlGroups(root)) {
    for (const GroupFiles& files : kGroupVersions) {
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

absl::Status CheckMemory(std::string_view what, double bytes) {
  if (bytes < kLeastCheckedBytes) return absl::OkStatus();
  const FreeMemory free = FreeMemory::Now();
  if (bytes <= static_cast<double>(free.bytes)) return absl::OkStatus();
  return Exhausted(what, BytesText(bytes) + ", more than", free);
}

absl::Status OutOfMemory(std::string_view what) {
  return Exhausted(what, "more than", FreeMemory::Now());
}

std::string BytesText(double bytes) {
  if (bytes < 1000) return absl::StrFormat("%.0f B", bytes);
  std::string_view prefixes = "kMGTPEZ";
  for (bytes /= 1000; bytes >= 999.95 && prefixes.size() > 1; bytes /= 1000)
    prefixes.remove_prefix(1);
  return absl::StrFormat("%.1f %cB", bytes, prefixes.front());
}

}  // namespace moe

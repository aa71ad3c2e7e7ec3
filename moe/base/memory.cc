#include "moe/base/memory.h"

#include <string>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace moe {
namespace {

absl::Status Exhausted(std::string_view what, std::string_view needs,
                       FreeMemory free) {
  return absl::ResourceExhaustedError(
      absl::StrCat("out of memory: ", what, " needs ", needs, " the ",
                   BytesText(free.bytes), " free ", free.where));
}

}  // namespace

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

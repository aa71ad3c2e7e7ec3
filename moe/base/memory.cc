#include "moe/base/memory.h"

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"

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

absl::StatusOr<int64_t> ParseBytes(std::string_view text) {
  const std::string lower =
      absl::AsciiStrToLower(absl::StripAsciiWhitespace(text));
  std::string_view rest = lower;
  const bool decimal =
      !absl::ConsumeSuffix(&rest, "ib") && absl::ConsumeSuffix(&rest, "b");
  const size_t power =
      rest.empty() ? 0 : std::string_view("kmgt").find(rest.back()) + 1;
  rest.remove_suffix(power > 0 ? 1 : 0);
  double bytes = 0;
  const bool number = absl::SimpleAtod(rest, &bytes);
  bytes *= std::pow(decimal ? 1000 : 1024, power);
  if (number && bytes >= 1 && bytes < 0x1p62) return std::llround(bytes);
  return absl::InvalidArgumentError(absl::StrCat(
      "\"", text, "\" is not a size, such as 8GiB, 1.5GB or 500MiB"));
}

}  // namespace moe

#include "moe/base/names.h"

#include <algorithm>
#include <cstddef>
#include <numeric>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace moe {
namespace {

size_t EditDistance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j <= b.size(); ++j) {
      const size_t replace =
          diagonal +
          (absl::ascii_tolower(letter) == absl::ascii_tolower(b[j - 1]) ? 0
                                                                        : 1);
      diagonal = std::exchange(row[j],
                               std::min({replace, row[j] + 1, row[j - 1] + 1}));
    }
  }
  return row.back();
}

}  // namespace

std::string UnknownName(std::string_view kind, std::string_view name,
                        std::span<const std::string> valid) {
  constexpr size_t kLongestQuoted = 100;
  name = name.substr(0, kLongestQuoted);
  const std::string unknown =
      absl::StrCat("unknown ", kind, " \"", absl::Utf8SafeCEscape(name), "\"");
  if (valid.empty()) return absl::StrCat(unknown, "; there are none");
  const auto nearest = std::ranges::min_element(
      valid, {},
      [&](const std::string& other) { return EditDistance(name, other); });
  return absl::StrCat(unknown, "; did you mean \"", *nearest,
                      "\"? Valid: ", absl::StrJoin(valid, ", "));
}

}  // namespace moe

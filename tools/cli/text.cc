#include "tools/cli/text.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "moe/base/tensor.h"

namespace moe::cli {
namespace {

double Mean(std::span<const int64_t> values) {
  return static_cast<double>(std::reduce(values.begin(), values.end())) /
         static_cast<double>(values.size());
}

// Continues `line` with `words`, and further lines from `column`.
std::string Wrap(std::string line, std::string_view words, size_t column) {
  constexpr size_t kWidth = 80;
  std::string text;
  for (const std::string_view word : absl::StrSplit(words, ' ')) {
    if (line.size() >= column && line.size() + 1 + word.size() > kWidth) {
      absl::StrAppend(&text, line, "\n");
      line.assign(column - 1, ' ');
    }
    absl::StrAppend(&line, " ", word);
  }
  return absl::StrCat(text, line, "\n");
}

}  // namespace

std::string CountText(int64_t count) {
  std::string text = absl::StrCat(count);
  for (int64_t at = std::ssize(text) - 3; at > (count < 0 ? 1 : 0); at -= 3) {
    text.insert(at, ",");
  }
  return text;
}

std::string Printable(std::string_view text) {
  std::string printable;
  for (const char& c : text) {
    const std::string_view one(&c, 1);
    printable += absl::ascii_iscntrl(c) ? absl::CEscape(one) : one;
  }
  return printable;
}

std::string Definition(std::string_view term, std::string_view meaning,
                       int column) {
  return Wrap(absl::StrFormat("  %-*s ", column - 4, term), meaning, column);
}

std::string Paragraph(std::string_view text) { return Wrap(" ", text, 2); }

std::string LoadChart(std::span<const int64_t> load) {
  constexpr int64_t kMostBars = 32;
  constexpr int kLongestBar = 48;
  const int64_t experts = std::ssize(load);
  const int64_t each = CeilDiv(experts, kMostBars);
  std::vector<double> means;
  for (int64_t first = 0; first < experts; first += each) {
    means.push_back(Mean(load.subspan(first, std::min(each, experts - first))));
  }
  if (means.empty() || Mean(load) == 0) return "  no expert got a token\n";
  const double longest = std::ranges::max(means);
  std::string text;
  for (int64_t first = 0; first < experts; first += each) {
    const int64_t last = std::min(first + each, experts) - 1;
    const double mean = means[first / each];
    const auto length = static_cast<size_t>(kLongestBar * mean / longest);
    absl::StrAppendFormat(
        &text, "  %9s |%-*s %.*f%s\n",
        last == first ? absl::StrCat(first) : absl::StrCat(first, "-", last),
        kLongestBar, std::string(length, '#'), each == 1 ? 0 : 1, mean,
        each == 1 ? "" : " each");
  }
  absl::StrAppendFormat(
      &text, "  largest load / mean load: %.2f; idle experts: %d of %d\n",
      static_cast<double>(std::ranges::max(load)) / Mean(load),
      std::ranges::count(load, 0), experts);
  return text;
}

}  // namespace moe::cli

#include "tools/training/page.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "tools/training/svg_charts.h"

namespace moe {
namespace {

constexpr std::string_view kHead = R"(<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Router comparison</title>
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #222; background: #fff;
       max-width: 1160px; margin: 24px auto; padding: 0 16px; overflow-wrap: break-word }
h1 { font-size: 24px; margin: 0 } h2 { font-size: 18px; margin: 28px 0 6px }
p { margin: 6px 0 } .help { color: #555; font-size: 13px }
.scroll, pre { overflow-x: auto }
table { border-collapse: collapse; width: 100%; margin: 12px 0; font-variant-numeric: tabular-nums }
th, td { padding: 4px 10px; text-align: right; white-space: nowrap; border-bottom: 1px solid #e4e4e4 }
th:first-child, td:first-child { text-align: left; padding-left: 0 }
.grid { display: grid; gap: 12px 20px; margin-top: 16px;
        grid-template-columns: repeat(auto-fill, minmax(min(100%, var(--cell)), 1fr)) }
figure { margin: 0; min-width: 0 } figcaption { font-weight: 600 } .legend { max-width: 300px }
</style>
<h1>Router comparison</h1>
)";

std::string Element(std::string_view tag, std::string_view text) {
  return absl::StrCat("<", tag, ">", EscapeMarkup(text), "</", tag, ">");
}

std::string Help(std::string_view text) {
  return absl::StrCat("<p class=help>", EscapeMarkup(text), "</p>\n");
}

std::string Table(const std::vector<std::vector<std::string>>& rows) {
  std::string html = "<div class=scroll><table>\n";
  std::string_view tag = "th";
  for (const std::vector<std::string>& row : rows) {
    html += "<tr>";
    for (const std::string& cell : row) html += Element(tag, cell);
    html += "</tr>\n";
    tag = "td";
  }
  return html + "</table></div>\n";
}

std::string Figures(const Page::Section& section) {
  std::string html = Element("h2", section.title) + Help(section.help);
  if (!section.legend.empty())
    absl::StrAppend(&html, "<div class=legend>", section.legend, "</div>");
  absl::StrAppend(&html, R"(<div class=grid style="--cell: )",
                  section.least_pixels, R"(px">)");
  for (const auto& [caption, svg] : section.figures) {
    absl::StrAppend(&html, "<figure>", Element("figcaption", caption), svg,
                    "</figure>\n");
  }
  return html + "</div>\n";
}

// The characters of UTF-8 text.
size_t Columns(std::string_view text) {
  return std::ranges::count_if(text, [](char c) { return (c & 0xC0) != 0x80; });
}

}  // namespace

std::string Page::Html() const {
  std::string html = absl::StrCat(kHead, Element("p", summary), Table(rows));
  for (const std::string& note : notes) html += Element("p", note);
  html += Help(help);
  for (const Section& section : sections) html += Figures(section);
  html += "<h2>Configs</h2>\n";
  for (const auto& [name, config] : configs) {
    absl::StrAppend(&html, "<details>", Element("summary", name),
                    Element("pre", config), "</details>\n");
  }
  return html + "</html>\n";
}

std::string TextTable(const std::vector<std::vector<std::string>>& rows) {
  std::vector<size_t> widths(rows.front().size());
  for (const std::vector<std::string>& row : rows) {
    for (size_t i = 0; i < widths.size(); ++i) {
      widths[i] = std::max(widths[i], Columns(row.at(i)));
    }
  }
  std::string text;
  for (const std::vector<std::string>& row : rows) {
    std::string line;
    for (size_t i = 0; i < widths.size(); ++i) {
      const std::string gap(widths[i] - Columns(row[i]), ' ');
      line += i == 0 ? row[i] + gap : absl::StrCat("  ", gap, row[i]);
    }
    absl::StrAppend(&text, absl::StripTrailingAsciiWhitespace(line), "\n");
  }
  return text;
}

std::string DifferenceCell(const Estimate& difference) {
  std::string cell = absl::StrFormat(
      "%s%+.3f", difference.WithinNoise() ? "~ " : "", difference.mean);
  if (difference.margin)
    absl::StrAppendFormat(&cell, " ± %.3f", *difference.margin);
  return cell;
}

std::string NoiseNote(std::string_view baseline, std::string_view unit,
                      int64_t count) {
  return absl::StrCat("~ The difference from ", baseline, " ",
                      count > 1 ? "is" : "may be", " within the noise: ",
                      count > 1 ? "its 95% interval includes 0"
                                : absl::StrCat("one ", unit, " cannot tell"),
                      ". More ", unit, "s would narrow it down.");
}

}  // namespace moe

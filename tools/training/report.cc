#include "tools/training/report.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "moe/config/json.h"
#include "tools/training/comparison_table.h"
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

constexpr std::string_view kColumnHelp =
    "<p class=help>Loss is in nats a byte, with its standard deviation over "
    "the "
    "seeds. The other figures are from the end of training. Load ratio: the "
    "busiest expert's load over the mean, in the least even layer. Dead: "
    "experts with no token. Dropped: assignments over capacity. Unrouted: "
    "tokens with no expert. Experts and nodes: those that a token goes "
    "to.</p>\n";

// Dark enough to be read as text on white.
constexpr std::array kColors = {"#1b63b5", "#d1491c", "#18864b", "#8a3fbf",
                                "#b07d00", "#0c8b9c", "#c72a7d", "#6b4a2b",
                                "#404a57", "#6f8a00"};

std::string Element(std::string_view tag, std::string_view text) {
  return absl::StrCat("<", tag, ">", EscapeMarkup(text), "</", tag, ">");
}

std::string Figure(std::string_view caption, std::string_view svg) {
  return absl::StrCat("<figure>", Element("figcaption", caption), svg,
                      "</figure>\n");
}

std::string Table(const Comparison& comparison) {
  std::string html = "<div class=scroll><table>\n";
  std::string_view tag = "th";
  for (const std::vector<std::string>& row : TableCells(comparison)) {
    html += "<tr>";
    for (const std::string& cell : row) html += Element(tag, cell);
    html += "</tr>\n";
    tag = "td";
  }
  html += "</table></div>\n";
  for (const std::string& note : TableNotes(comparison)) {
    html += Element("p", note);
  }
  return absl::StrCat(html, kColumnHelp);
}

using Outcomes = std::vector<const Outcome*>;

std::string Chart(
    std::string_view title, const Outcomes& outcomes,
    absl::FunctionRef<std::optional<double>(const CurvePoint&)> value_of) {
  std::vector<Series> series;
  for (const Outcome* outcome : outcomes) {
    Series line = {outcome->candidate.name,
                   kColors[series.size() % kColors.size()],
                   outcome->lookahead.any()};
    for (const CurvePoint& point : outcome->curve) {
      if (const std::optional<double> value = value_of(point)) {
        line.points.emplace_back(point.step, *value);
      }
    }
    series.push_back(line);
  }
  return Figure(title, LineChart(title, series));
}

// Curves that lie close together come apart when the first is subtracted.
std::optional<double> LossAbove(const Outcome& first, const CurvePoint& point) {
  if (!point.held_out_loss) return std::nullopt;
  return *point.held_out_loss -
         *std::ranges::find(first.curve, point.step, &CurvePoint::step)
              ->held_out_loss;
}

std::string Curves(const Outcomes& outcomes) {
  const Outcome& first = *outcomes.front();
  return absl::StrCat(
      "<h2>Loss and balance</h2><p class=help>Means over the seeds. A dashed "
      "line is a router that looks at later tokens.</p>"
      R"(<div class=grid style="--cell: 460px">)",
      Chart("Training loss", outcomes,
            [](const CurvePoint& point) { return point.training_loss; }),
      Chart("Held-out loss", outcomes,
            [](const CurvePoint& point) { return point.held_out_loss; }),
      Chart("Held-out loss minus that of " + first.candidate.name, outcomes,
            [&](const CurvePoint& point) { return LossAbove(first, point); }),
      Chart("Load ratio (1 is even)", outcomes,
            [](const CurvePoint& point) { return point.load_ratio; }),
      "</div>\n");
}

std::string LoadOverTime(const Outcome& outcome) {
  std::vector<HeatPanel> panels(outcome.curve.front().loads.size());
  std::vector<int64_t> steps;
  for (const CurvePoint& point : outcome.curve) {
    steps.push_back(point.step);
    for (size_t i = 0; i < panels.size(); ++i) {
      panels[i].title = absl::StrCat("layer ", i);
      std::vector<double>& column =
          panels[i].columns.emplace_back(point.loads[i].Shares());
      for (double& share : column) share *= static_cast<double>(column.size());
    }
  }
  return Figure(outcome.candidate.name, HeatMap(panels, steps));
}

std::string HeatMaps(const Outcomes& outcomes, int64_t layers) {
  constexpr int64_t kPixelsPerLayer = 175;
  std::string html = absl::StrCat(
      "<h2>Expert load over time</h2><p class=help>A row for each expert; its "
      "load over the mean load, for the first seed.</p><div class=legend>",
      HeatMapLegend(), R"(</div><div class=grid style="--cell: )",
      layers * kPixelsPerLayer, R"(px">)");
  for (const Outcome* outcome : outcomes) html += LoadOverTime(*outcome);
  return html + "</div>\n";
}

std::string Configs(const Comparison& comparison) {
  std::string html = "<h2>Configs</h2>\n";
  for (const Outcome& outcome : comparison.outcomes) {
    const Candidate& candidate = outcome.candidate;
    absl::StrAppend(
        &html, "<details>", Element("summary", candidate.name),
        Element("pre", ToJsonText(candidate.layer.ToJson(), /*indented=*/true)),
        "</details>\n");
  }
  return html;
}

}  // namespace

std::string ReportPage(const Comparison& comparison) {
  Outcomes trained;
  for (const Outcome& outcome : comparison.outcomes) {
    if (outcome.status.ok()) trained.push_back(&outcome);
  }
  std::string page = absl::StrCat(
      kHead, Element("p", DescribeBudget(comparison)), Table(comparison));
  if (!trained.empty()) {
    absl::StrAppend(&page, Curves(trained),
                    HeatMaps(trained, comparison.plan.settings.layers));
  }
  return absl::StrCat(page, Configs(comparison), "</html>\n");
}

}  // namespace moe

#include "tools/training/report.h"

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
#include "tools/training/page.h"
#include "tools/training/svg_charts.h"

namespace moe {
namespace {

constexpr const char* kColumnHelp =
    "Loss is in nats a byte, with its standard deviation over the seeds. "
    "Difference: the loss minus the baseline's, seed by seed, with its 95% "
    "interval. The other figures are from the end of training. Load ratio: the "
    "busiest expert's load over the mean, in the least even layer. Dead: "
    "experts with no token. Dropped: assignments over capacity. Unrouted: "
    "tokens with no expert. Experts and nodes: those that a token goes to.";

using Outcomes = std::vector<const Outcome*>;
// `index` is the point's place in its curve.
using Measure =
    absl::FunctionRef<std::optional<Estimate>(const CurvePoint&, size_t index)>;

std::string Chart(std::string_view title, const Outcomes& outcomes,
                  Measure measure) {
  std::vector<Series> series;
  for (const Outcome* outcome : outcomes) {
    Series line = {outcome->candidate.name, outcome->lookahead.any()};
    for (size_t i = 0; i < outcome->curve.size(); ++i) {
      const CurvePoint& point = outcome->curve[i];
      if (const std::optional<Estimate> value = measure(point, i)) {
        line.points.push_back({static_cast<double>(point.step), value->mean,
                               value->margin.value_or(0)});
      }
    }
    series.push_back(line);
  }
  return LineChart(title, "step", series);
}

Page::Section Curves(const Outcomes& outcomes, const Outcome* baseline) {
  constexpr int64_t kPixels = 460;
  Page::Section section = {
      "Loss and balance",
      "Means over the seeds. A band is a 95% interval. A dashed line is a "
      "router that looks at later tokens.",
      "", kPixels};
  const auto add = [&](const std::string& title, Measure measure) {
    section.figures.emplace_back(title, Chart(title, outcomes, measure));
  };
  add("Training loss", [](const CurvePoint& point, size_t) {
    return Estimate{point.training_loss};
  });
  add("Held-out loss",
      [](const CurvePoint& point, size_t) -> std::optional<Estimate> {
        if (point.held_out_losses.empty()) return std::nullopt;
        return Estimate::Of(point.held_out_losses);
      });
  if (baseline != nullptr) {
    add("Held-out loss minus that of " + baseline->candidate.name,
        [&](const CurvePoint& point, size_t i) -> std::optional<Estimate> {
          if (point.held_out_losses.empty()) return std::nullopt;
          return Estimate::OfDifferences(point.held_out_losses,
                                         baseline->curve[i].held_out_losses);
        });
  }
  add("Load ratio (1 is even)", [](const CurvePoint& point, size_t) {
    return Estimate{point.load_ratio};
  });
  return section;
}

std::string LoadOverTime(std::string_view title, const Outcome& outcome) {
  std::vector<HeatPanel> panels(outcome.curve.front().loads.size());
  for (const CurvePoint& point : outcome.curve) {
    for (size_t i = 0; i < panels.size(); ++i) {
      panels[i].title = absl::StrCat("layer ", i);
      std::vector<double>& column =
          panels[i].columns.emplace_back(point.loads[i].Shares());
      for (double& share : column) share *= static_cast<double>(column.size());
    }
  }
  return HeatMap(title, panels, "step 0",
                 absl::StrCat(outcome.curve.back().step));
}

Page::Section HeatMaps(const Outcomes& outcomes, int64_t layers) {
  constexpr int64_t kPixelsPerLayer = 175;
  Page::Section section = {
      "Expert load over time",
      "A row for each expert; its load over the mean load, for the first seed.",
      HeatMapLegend(), layers * kPixelsPerLayer};
  for (const Outcome* outcome : outcomes) {
    section.figures.emplace_back(outcome->candidate.name,
                                 LoadOverTime(section.title, *outcome));
  }
  return section;
}

}  // namespace

std::string ReportPage(const Comparison& comparison) {
  Page page = {DescribeBudget(comparison), TableCells(comparison),
               TableNotes(comparison), kColumnHelp};
  Outcomes trained;
  for (const Outcome& outcome : comparison.outcomes) {
    if (outcome.status.ok()) trained.push_back(&outcome);
    page.configs.emplace_back(
        outcome.candidate.name,
        ToJsonText(outcome.candidate.layer.ToJson(), /*indented=*/true));
  }
  if (!trained.empty()) {
    page.sections = {Curves(trained, comparison.Baseline()),
                     HeatMaps(trained, comparison.plan.settings.layers)};
  }
  return page.Html();
}

}  // namespace moe

// Charts as inline SVG elements, which need no script, style sheet or font.
// All text is escaped.

#ifndef TOOLS_TRAINING_SVG_CHARTS_H_
#define TOOLS_TRAINING_SVG_CHARTS_H_

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace moe {

// For the content or an attribute of an HTML or SVG element.
std::string EscapeMarkup(std::string_view text);

struct Series {
  std::string name;
  std::string color;
  bool dashed = false;
  std::vector<std::pair<double, double>> points;  // (step, value), all finite.
};

// Each line is named at its right end. At least one series has a point.
std::string LineChart(std::string_view title, std::span<const Series> series);

// A column for each of `steps`, and a row for each expert.
struct HeatPanel {
  std::string title;
  // [steps][experts]: an expert's load over the mean load.
  std::vector<std::vector<double>> columns;
};

// The panels side by side.
std::string HeatMap(std::span<const HeatPanel> panels,
                    std::span<const int64_t> steps);
std::string HeatMapLegend();

}  // namespace moe

#endif  // TOOLS_TRAINING_SVG_CHARTS_H_

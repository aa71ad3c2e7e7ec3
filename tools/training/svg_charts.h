// Charts as inline SVG elements, which need no script, style sheet or font.
// All text is escaped.

#ifndef TOOLS_TRAINING_SVG_CHARTS_H_
#define TOOLS_TRAINING_SVG_CHARTS_H_

#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace moe {

// For the content or an attribute of an HTML or SVG element.
std::string EscapeMarkup(std::string_view text);

// All finite.
struct Point {
  double x;
  double y;
  double margin = 0;  // A band reaches this far above and below.
};

struct Series {
  std::string name;
  bool dashed = false;
  std::vector<Point> points;  // By rising x.
};

// Each line is named at its right end. At least one series has a point.
std::string LineChart(std::string_view title, std::string_view x_label,
                      std::span<const Series> series);

// A row for each expert.
struct HeatPanel {
  std::string title;
  // [columns][experts]: an expert's load over the mean load.
  std::vector<std::vector<double>> columns;
};

// The panels side by side. `first` and `last` name those columns.
std::string HeatMap(std::string_view title, std::span<const HeatPanel> panels,
                    std::string_view first, std::string_view last);
std::string HeatMapLegend();

}  // namespace moe

#endif  // TOOLS_TRAINING_SVG_CHARTS_H_

#include "tools/training/svg_charts.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <limits>
#include <ranges>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"

namespace moe {
namespace {

constexpr double kLineHeight = 14;
constexpr std::string_view kGrey = "#555";
// Dark enough to be read as text on white.
constexpr std::array kColors = {"#1b63b5", "#d1491c", "#18864b", "#8a3fbf",
                                "#b07d00", "#0c8b9c", "#c72a7d", "#6b4a2b",
                                "#404a57", "#6f8a00"};

const char* ColorOf(const Series& line, std::span<const Series> series) {
  return kColors[(&line - series.data()) % kColors.size()];
}

std::string Svg(double width, double height, std::string_view label,
                std::string_view body) {
  return absl::StrFormat(
      R"(<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 %g %g" )"
      R"(role="img" aria-label="%s" font-size="12" font-family="sans-serif" )"
      R"(style="background: #fff">%s</svg>)"
      "\n",
      width, height, EscapeMarkup(label), body);
}

// `y` is the middle of the line.
std::string Text(double x, double y, std::string_view text,
                 std::string_view anchor = "start",
                 std::string_view color = kGrey) {
  return absl::StrFormat(
      R"(<text x="%.1f" y="%.1f" text-anchor="%s" fill="%s">%s</text>)", x,
      y + 4, anchor, color, EscapeMarkup(text));
}

std::string Line(double x1, double y1, double x2, double y2,
                 std::string_view color) {
  return absl::StrFormat(
      R"(<line x1="%.1f" y1="%.1f" x2="%.1f" y2="%.1f" stroke="%s"/>)", x1, y1,
      x2, y2, color);
}

// Maps values to pixels, over a range that starts and ends on a round tick.
class Axis {
 public:
  Axis(double low, double high, double least_span, double from, double to)
      : from_(from), to_(to) {
    constexpr double kMostTicks = 7;
    const double rough = std::max(high - low, least_span) / kMostTicks;
    const double power = std::pow(10, std::floor(std::log10(rough)));
    for (const double multiple : {10, 5, 2, 1}) {
      if (multiple * power >= rough) tick_ = multiple * power;
    }
    first_ = std::floor(low / tick_);
    ticks_ = std::max(1, static_cast<int>(std::ceil(high / tick_) - first_));
  }

  double Pixel(double value) const {
    return from_ + (to_ - from_) * (value / tick_ - first_) / ticks_;
  }
  std::vector<double> Ticks() const {
    std::vector<double> values;
    for (int i = 0; i <= ticks_; ++i) values.push_back((first_ + i) * tick_);
    return values;
  }

 private:
  double from_;
  double to_;
  double tick_ = 1;
  double first_ = 0;  // In ticks.
  int ticks_ = 1;
};

struct Plot {
  static constexpr double kWidth = 560;
  static constexpr double kLeft = 46;
  static constexpr double kRight = 420;
  static constexpr double kTop = 12;

  double bottom;
  Axis x;
  Axis y;
};

Plot FitPlot(std::span<const Series> series) {
  double last_x = 0;
  double low = std::numeric_limits<double>::max();
  double high = std::numeric_limits<double>::lowest();
  for (const Series& line : series) {
    for (const auto& [x, y, margin] : line.points) {
      last_x = std::max(last_x, x);
      low = std::min(low, y - margin);
      high = std::max(high, y + margin);
    }
  }
  const double bottom =
      std::max(280.0, kLineHeight * static_cast<double>(series.size() + 1));
  return {bottom, Axis(0, last_x, 7, Plot::kLeft, Plot::kRight),
          Axis(low, high, 0.01 * std::max(1.0, high), bottom, Plot::kTop)};
}

std::string Grid(const Plot& plot, std::string_view x_label) {
  std::string svg;
  for (const double value : plot.y.Ticks()) {
    const double y = plot.y.Pixel(value);
    absl::StrAppend(&svg, Line(Plot::kLeft, y, Plot::kRight, y, "#e4e4e4"),
                    Text(Plot::kLeft - 6, y, absl::StrCat(value), "end"));
  }
  for (const double step : plot.x.Ticks()) {
    svg += Text(plot.x.Pixel(step), plot.bottom + kLineHeight,
                absl::StrCat(step), "middle");
  }
  return svg + Text((Plot::kLeft + Plot::kRight) / 2,
                    plot.bottom + 2 * kLineHeight + 2, x_label, "middle");
}

std::string Corner(const Plot& plot, double x, double y) {
  return absl::StrFormat("%.1f,%.1f ", plot.x.Pixel(x), plot.y.Pixel(y));
}

std::string Band(const Plot& plot, const Series& line, std::string_view color) {
  if (std::ranges::none_of(line.points, &Point::margin)) return "";
  std::string corners;
  for (const auto& [x, y, margin] : line.points)
    corners += Corner(plot, x, y + margin);
  for (const auto& [x, y, margin] : std::views::reverse(line.points))
    corners += Corner(plot, x, y - margin);
  return absl::StrFormat(
      R"(<polygon points="%s" fill="%s" fill-opacity="0.12"/>)", corners,
      color);
}

std::string Curve(const Plot& plot, const Series& line,
                  std::string_view color) {
  std::string points;
  for (const Point& point : line.points)
    points += Corner(plot, point.x, point.y);
  return absl::StrFormat(
      R"(<polyline points="%s" fill="none" stroke="%s" stroke-width="1.8"%s>)"
      "<title>%s</title></polyline>",
      points, color, line.dashed ? R"( stroke-dasharray="5 3")" : "",
      EscapeMarkup(line.name));
}

// Long names keep their end, which is where the paths of configs differ.
std::string Shortened(std::string_view name) {
  constexpr size_t kLongest = 19;
  if (name.size() <= kLongest) return std::string(name);
  name.remove_prefix(name.size() - kLongest + 1);
  // Not in the middle of a UTF-8 character.
  while (!name.empty() && (name.front() & 0xC0) == 0x80) name.remove_prefix(1);
  return absl::StrCat("…", name);
}

// Each name stands as near to its line's end as the names below it allow.
std::string Names(const Plot& plot, std::span<const Series> series) {
  std::vector<const Series*> rising;
  for (const Series& line : series) {
    if (!line.points.empty()) rising.push_back(&line);
  }
  std::ranges::stable_sort(
      rising, {}, [](const Series* line) { return line->points.back().y; });
  std::string svg;
  double y = plot.bottom + kLineHeight - 4;
  auto above = static_cast<double>(rising.size());
  for (const Series* line : rising) {
    const double end_x = plot.x.Pixel(line->points.back().x);
    const double end_y = plot.y.Pixel(line->points.back().y);
    y = std::min(std::max(end_y, Plot::kTop + --above * kLineHeight),
                 y - kLineHeight);
    absl::StrAppendFormat(
        &svg, R"(<circle cx="%.1f" cy="%.1f" r="2.5" fill="%s"/>%s%s)", end_x,
        end_y, ColorOf(*line, series),
        Line(end_x + 4, end_y, Plot::kRight + 16, y, "#ccc"),
        Text(Plot::kRight + 19, y, Shortened(line->name), "start",
             ColorOf(*line, series)));
  }
  return svg;
}

// Blue for a quarter of the mean load or less, red for four times or more.
std::string HeatColor(double ratio) {
  if (ratio == 0) return "#000";
  constexpr std::array<double, 3> kEven = {244, 244, 240};
  constexpr std::array<double, 3> kStarved = {40, 105, 180};
  constexpr std::array<double, 3> kCrowded = {190, 30, 40};
  const double strength = std::min(1.0, std::abs(std::log2(ratio)) / 2);
  const std::array<double, 3>& end = ratio < 1 ? kStarved : kCrowded;
  std::string color = "#";
  for (size_t i = 0; i < end.size(); ++i) {
    absl::StrAppendFormat(&color, "%02x",
                          std::lround(std::lerp(kEven[i], end[i], strength)));
  }
  return color;
}

std::string Cell(size_t column, size_t row, double ratio) {
  return absl::StrFormat(
      R"(<rect x="%d" y="%d" width="1" height="1" fill="%s"/>)", column, row,
      HeatColor(ratio));
}

// Stretches cells of size 1 over a box.
std::string Cells(double x, double y, double width, double height,
                  size_t columns, size_t rows, std::string_view cells) {
  return absl::StrFormat(
      R"(<svg x="%g" y="%g" width="%g" height="%g" viewBox="0 0 %d %d" )"
      R"(preserveAspectRatio="none" shape-rendering="crispEdges">%s</svg>)",
      x, y, width, height, columns, rows, cells);
}

}  // namespace

std::string EscapeMarkup(std::string_view text) {
  return absl::StrReplaceAll(text, {{"&", "&amp;"},
                                    {"<", "&lt;"},
                                    {">", "&gt;"},
                                    {"\"", "&quot;"},
                                    {"'", "&#39;"}});
}

std::string LineChart(std::string_view title, std::string_view x_label,
                      std::span<const Series> series) {
  const Plot plot = FitPlot(series);
  std::string body = Grid(plot, x_label);
  for (const Series& line : series)
    body += Band(plot, line, ColorOf(line, series));
  for (const Series& line : series)
    body += Curve(plot, line, ColorOf(line, series));
  return Svg(Plot::kWidth, plot.bottom + 3 * kLineHeight, title,
             body + Names(plot, series));
}

std::string HeatMap(std::string_view title, std::span<const HeatPanel> panels,
                    std::string_view first, std::string_view last) {
  constexpr double kWidth = 160;
  constexpr double kHeight = 112;
  constexpr double kGap = 12;
  constexpr double kTop = 18;
  constexpr double kBottom = kTop + kHeight;
  const size_t columns = panels.front().columns.size();
  size_t experts = 0;
  for (const std::vector<double>& column : panels.front().columns)
    experts = std::max(experts, column.size());
  double x = 30;
  std::string body = Text(x - 4, kTop + 4, "0", "end") +
                     Text(x - 4, kBottom - 4, absl::StrCat(experts - 1), "end");
  for (const HeatPanel& panel : panels) {
    std::string cells;
    for (size_t i = 0; i < columns; ++i) {
      for (size_t e = 0; e < panel.columns[i].size(); ++e) {
        cells += Cell(i, e, panel.columns[i][e]);
      }
    }
    absl::StrAppend(&body, Text(x, 7, panel.title),
                    Cells(x, kTop, kWidth, kHeight, columns, experts, cells),
                    Text(x, kBottom + 10, first),
                    Text(x + kWidth, kBottom + 10, last, "end"));
    x += kWidth + kGap;
  }
  return Svg(x, kBottom + 20, title, body);
}

std::string HeatMapLegend() {
  constexpr std::array<std::pair<double, const char*>, 6> kMarks = {
      {{0, "none"},
       {0.25, "≤ ¼"},
       {0.5, "½"},
       {1, "mean"},
       {2, "2"},
       {4, "≥ 4"}}};
  constexpr double kMarkWidth = 50;
  std::string cells;
  std::string labels;
  for (size_t i = 0; i < kMarks.size(); ++i) {
    cells += Cell(i, 0, kMarks[i].first);
    labels += Text((static_cast<double>(i) + 0.5) * kMarkWidth, 22,
                   kMarks[i].second, "middle");
  }
  const double width = kMarkWidth * kMarks.size();
  return Svg(width, 30, "Load over the mean load",
             Cells(0, 0, width, 12, kMarks.size(), 1, cells) + labels);
}

}  // namespace moe

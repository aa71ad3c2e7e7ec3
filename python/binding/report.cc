// The tables, charts and page of `moe compare`, for comparisons made in Python.

#include <array>
#include <cmath>
#include <cstdint>
#include <filesystem>
#include <string>
#include <tuple>
#include <vector>

#include "moe/io/output_file.h"
#include "nanobind/stl/array.h"
#include "nanobind/stl/filesystem.h"
#include "nanobind/stl/optional.h"
#include "nanobind/stl/pair.h"
#include "nanobind/stl/string.h"
#include "nanobind/stl/string_view.h"
#include "nanobind/stl/tuple.h"
#include "nanobind/stl/vector.h"
#include "python/binding/arrays.h"
#include "tools/training/estimate.h"
#include "tools/training/page.h"
#include "tools/training/svg_charts.h"

namespace moe::python {
namespace {

using std::string;
using Rows = std::vector<std::vector<string>>;

// A point is x, y and a margin.
string Chart(
    const string& title, const string& x_label,
    const std::vector<std::pair<string, std::vector<std::array<double, 3>>>>&
        lines) {
  std::vector<Series> series;
  bool any = false;
  for (const auto& [name, points] : lines) {
    Series& line = series.emplace_back(name);
    for (const auto& [x, y, margin] : points) {
      if (std::isfinite(x + y + margin)) line.points.push_back({x, y, margin});
    }
    any |= !line.points.empty();
  }
  return any ? LineChart(title, x_label, series) : "";
}

string Html(
    const string& summary, const Rows& rows, const std::vector<string>& notes,
    const string& help,
    const std::vector<std::tuple<string, string, string, int64_t, Page::Named>>&
        sections,
    const Page::Named& configs) {
  Page page = {summary, rows, notes, help, {}, configs};
  for (const auto& section : sections)
    page.sections.push_back(std::make_from_tuple<Page::Section>(section));
  return page.Html();
}

}  // namespace

void BindReport(nb::module_& module) {
  nb::class_<Estimate>(module, "Estimate")
      .def_static(
          "of_differences",
          [](const std::vector<double>& a, const std::vector<double>& b) {
            return Estimate::OfDifferences(a, b);
          })
      .def_ro("mean", &Estimate::mean)
      .def_ro("margin", &Estimate::margin)
      .def_prop_ro("within_noise", &Estimate::WithinNoise)
      .def("__str__", DifferenceCell);
  module.def("noise_note", NoiseNote);
  module.def("text_table", TextTable);
  module.def("line_chart", Chart);
  module.def("heat_map", [](const string& title,
                            const std::vector<std::vector<double>>& columns,
                            const string& first, const string& last) {
    const HeatPanel panel = {"", columns};
    return HeatMap(title, {&panel, 1}, first, last);
  });
  module.def("heat_map_legend", HeatMapLegend);
  module.def("report_page", Html);
  module.def("write_file",
             [](const std::filesystem::path& path, const string& text) {
               CheckWritten(WriteFile(path, text));
             });
}

}  // namespace moe::python

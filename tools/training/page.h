// A comparison of routers as a table for a terminal, and as one HTML page that
// loads nothing and runs no script. All but the charts is plain text.

#ifndef TOOLS_TRAINING_PAGE_H_
#define TOOLS_TRAINING_PAGE_H_

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "tools/training/estimate.h"

namespace moe {

struct Page {
  using Named = std::vector<std::pair<std::string, std::string>>;

  struct Section {
    std::string title;
    std::string help;
    std::string legend;    // SVG, or empty.
    int64_t least_pixels;  // Of a figure's width.
    Named figures;         // Captions, and SVG.
  };

  std::string Html() const;

  std::string summary;
  std::vector<std::vector<std::string>> rows;  // The headings come first.
  std::vector<std::string> notes;
  std::string help;  // On the columns.
  std::vector<Section> sections;
  Named configs;
};

// In columns. All rows have as many cells as the first.
std::string TextTable(const std::vector<std::vector<std::string>>& rows);

// Marks a difference that is within the noise, which the note then explains.
// There were `count` of `unit`, such as "seed".
std::string DifferenceCell(const Estimate& difference);
std::string NoiseNote(std::string_view baseline, std::string_view unit,
                      int64_t count);

}  // namespace moe

#endif  // TOOLS_TRAINING_PAGE_H_

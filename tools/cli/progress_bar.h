// A progress bar on stderr, if that is a terminal; otherwise nothing. For one
// thread at a time.

#ifndef TOOLS_CLI_PROGRESS_BAR_H_
#define TOOLS_CLI_PROGRESS_BAR_H_

#include <cstdint>
#include <string>
#include <string_view>

#include "tools/bench/stopwatch.h"

namespace moe::cli {

class ProgressBar {
 public:
  ProgressBar(std::string label, int64_t total);
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar() { Clear(); }

  // Cheap: redraws at most ten times a second. `note` follows the bar.
  void Update(int64_t done, std::string_view note = "");

  // Erases the bar until the next Update. Call it before printing a line.
  void Clear();

 private:
  std::string label_;
  int64_t total_;
  bool terminal_;
  bool visible_ = false;
  bench::Stopwatch since_drawn_;
};

}  // namespace moe::cli

#endif  // TOOLS_CLI_PROGRESS_BAR_H_

#include "tools/cli/progress_bar.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <string>
#include <string_view>
#include <utility>

#include "absl/strings/str_format.h"

namespace moe::cli {
namespace {

size_t TerminalColumns() {
  winsize size = {};
  ioctl(STDERR_FILENO, TIOCGWINSZ, &size);
  return size.ws_col > 0 ? size.ws_col : 80;
}

}  // namespace

ProgressBar::ProgressBar(std::string label, int64_t total)
    : label_(std::move(label)),
      total_(std::max<int64_t>(total, 1)),
      terminal_(isatty(STDERR_FILENO) == 1) {}

void ProgressBar::Update(int64_t done, std::string_view note) {
  constexpr double kIntervalSeconds = 0.1;
  constexpr int kLength = 24;
  if (!terminal_ || (visible_ && since_drawn_.Seconds() < kIntervalSeconds)) {
    return;
  }
  const int64_t percent = 100 * std::clamp<int64_t>(done, 0, total_) / total_;
  const std::string line =
      absl::StrFormat("%s [%-*s] %3d%% %s", label_, kLength,
                      std::string(percent * kLength / 100, '#'), percent, note);
  std::fflush(stdout);
  // A line that wrapped could not be redrawn.
  absl::FPrintF(stderr, "\r%s\x1b[K", line.substr(0, TerminalColumns() - 1));
  visible_ = true;
  since_drawn_ = {};
}

void ProgressBar::Clear() {
  if (visible_) std::fputs("\r\x1b[K", stderr);
  visible_ = false;
}

}  // namespace moe::cli

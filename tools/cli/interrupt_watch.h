// While one exists, Ctrl-C, SIGTERM and SIGHUP do not end the process, but ask
// it to stop. Only one may exist at a time.

#ifndef TOOLS_CLI_INTERRUPT_WATCH_H_
#define TOOLS_CLI_INTERRUPT_WATCH_H_

#include <array>
#include <csignal>

namespace moe::cli {

class InterruptWatch {
 public:
  InterruptWatch();
  InterruptWatch(const InterruptWatch&) = delete;
  InterruptWatch& operator=(const InterruptWatch&) = delete;
  ~InterruptWatch();

  bool interrupted() const;

 private:
  static constexpr std::array kSignals = {SIGINT, SIGTERM, SIGHUP};

  std::array<struct sigaction, kSignals.size()> previous_;
};

}  // namespace moe::cli

#endif  // TOOLS_CLI_INTERRUPT_WATCH_H_

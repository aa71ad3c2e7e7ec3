#include "tools/cli/interrupt_watch.h"

#include <atomic>
#include <csignal>
#include <cstddef>

namespace moe::cli {
namespace {

std::atomic<bool> signalled = false;

}  // namespace

InterruptWatch::InterruptWatch() {
  signalled = false;
  struct sigaction action = {};
  action.sa_handler = [](int /*signal*/) { signalled = true; };
  action.sa_flags = SA_RESTART;
  for (size_t i = 0; i < kSignals.size(); ++i) {
    sigaction(kSignals[i], nullptr, &previous_[i]);
    // What nohup ignores stays ignored.
    if (previous_[i].sa_handler != SIG_IGN) {
      sigaction(kSignals[i], &action, nullptr);
    }
  }
}

InterruptWatch::~InterruptWatch() {
  for (size_t i = 0; i < kSignals.size(); ++i) {
    sigaction(kSignals[i], &previous_[i], nullptr);
  }
}

bool InterruptWatch::interrupted() const { return signalled; }

}  // namespace moe::cli

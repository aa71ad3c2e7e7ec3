// Ranks that are threads of one process: for tests, and for trying a division
// of a layer with no launcher.

#ifndef TRANSPORTS_THREADS_H_
#define TRANSPORTS_THREADS_H_

#include <chrono>
#include <memory>
#include <vector>

#include "moe/base/device.h"
#include "moe/parallel/transport.h"

namespace moe {

struct ThreadTransportOptions {
  // For any one call. A rank whose transport is destroyed is missed at once.
  std::chrono::milliseconds time_limit = std::chrono::minutes(10);
  // If set, the ranks share this device, and their rows stay on it.
  Device* device = nullptr;
};

// One for each rank, each for a thread of its own.
std::vector<std::unique_ptr<Transport>> ThreadTransports(
    int ranks, const ThreadTransportOptions& options = {});

}  // namespace moe

#endif  // TRANSPORTS_THREADS_H_

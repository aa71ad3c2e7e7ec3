// The jobs of workload.h for a layer on a device. Their tensors stay there, in
// the type of the experts' products. A run queues several passes, each with a
// batch of its own and the next copy of the layer, waits once, and reports the
// mean. For a small batch it then replays the same passes from a graph.

#ifndef TOOLS_BENCH_DEVICE_WORKLOAD_H_
#define TOOLS_BENCH_DEVICE_WORKLOAD_H_

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "tools/bench/workload.h"

namespace moe::bench {

// With `backward`, and any step, after each forward pass.
absl::StatusOr<std::unique_ptr<Workload>> DeviceWorkload(
    MoELayer layer, const WorkloadOptions& options, bool backward,
    int64_t beyond_caches);

}  // namespace moe::bench

#endif  // TOOLS_BENCH_DEVICE_WORKLOAD_H_

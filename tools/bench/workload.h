// The jobs that `moe bench` times. Every run takes fresh input. A forward pass
// takes the next of enough copies of the layer that no cache holds its weights.
// Ranks share the tokens evenly, and a result is that of them all.

#ifndef TOOLS_BENCH_WORKLOAD_H_
#define TOOLS_BENCH_WORKLOAD_H_

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "moe/base/context.h"
#include "moe/layer/layer.h"

namespace moe::bench {

// The least that a run must do: the experts' arithmetic and memory traffic.
struct Work {
  double operations = 0;
  double bytes = 0;
};

struct RunResult {
  double seconds;
  Work work;
  int64_t activation_bytes = 0;  // Kept from forward to backward.
  double sent_bytes = 0;         // Between ranks, by dispatch and combine.
  double graph_seconds = 0;      // Replayed from a device's graph, if it was.
};

class Workload {
 public:
  virtual ~Workload() = default;
  virtual absl::StatusOr<RunResult> Run(Context& context, int64_t tokens) = 0;
};

struct WorkloadOptions {
  int64_t most_tokens;
  // If not 0, routing is replayed, and this share of the tokens take expert 0.
  double hot_share = 0;
  // Whether an AdamW step follows a backward pass.
  bool step = true;
};

absl::StatusOr<std::unique_ptr<Workload>> ForwardWorkload(
    MoELayer layer, const WorkloadOptions& options);

// Forward, backward and any step.
absl::StatusOr<std::unique_ptr<Workload>> TrainingWorkload(
    MoELayer layer, const WorkloadOptions& options);

// From logits to experts and weights, without the projection.
absl::StatusOr<std::unique_ptr<Workload>> RouterWorkload(
    MoELayer layer, const WorkloadOptions& options);

}  // namespace moe::bench

#endif  // TOOLS_BENCH_WORKLOAD_H_

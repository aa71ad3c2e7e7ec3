// What the workloads on the host and on a device are both made of.

#ifndef TOOLS_BENCH_PARTS_H_
#define TOOLS_BENCH_PARTS_H_

#include <cstdint>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "moe/base/buffer.h"
#include "moe/base/random.h"
#include "moe/training/load_statistics.h"
#include "tools/bench/workload.h"

namespace moe::bench {

// A layer so small that this many fit in a cache is timed from the cache.
inline constexpr int64_t kMostCopies = 256;
inline constexpr char kForTiming[] =
    "the layer fits, but not the copies and the buffer that keep timings out "
    "of the caches";
// The gradient is noise: a real rate would let the routing drift.
inline constexpr double kLearningRate = 1e-5;

// Makes a new batch in main memory for each run, which lasts until the next.
class Batches {
 public:
  // Those whose `first` is far apart make different batches.
  Batches(const MoELayer& layer, int64_t width, const WorkloadOptions& options,
          uint64_t first = 0);

  Batch Next(int64_t tokens);

 private:
  const Routing* SkewedRouting(RandomKey key, int64_t tokens);

  int64_t experts_;
  int64_t top_k_;
  int64_t width_;
  double hot_share_;
  const Ranks* ranks_;
  Buffer values_;
  std::vector<int32_t> token_ids_;
  uint64_t made_;
  OwnedRouting skewed_;
  Routing replay_;
};

// Times `body` from when all ranks are ready until all are done.
absl::StatusOr<RunResult> Timed(const MoELayer& layer,
                                absl::FunctionRef<absl::Status()> body);

// The router is left out, as is any expert that got no token.
Work ForwardWork(const MoELayer& layer, const Load& all);
// Of forward and backward, and with `step` of AdamW too.
Work TrainingWork(const MoELayer& layer, const Load& all, bool step);

int64_t CopiesFor(const MoELayer& layer, int64_t bytes);
// `layer`, and as many copies as make up `bytes`.
absl::StatusOr<std::vector<MoELayer>> WithCopies(MoELayer layer, int64_t bytes);

}  // namespace moe::bench

#endif  // TOOLS_BENCH_PARTS_H_

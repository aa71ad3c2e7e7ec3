// Times a workload beside the machine's ceilings.

#ifndef TOOLS_BENCH_MEASURE_H_
#define TOOLS_BENCH_MEASURE_H_

#include <algorithm>
#include <cstdint>

#include "absl/status/statusor.h"
#include "tools/bench/ceilings.h"
#include "tools/bench/workload.h"

namespace moe::bench {

// Every figure is a median.
struct Measurement {
  double compute_seconds() const { return work.operations / peak; }
  double memory_seconds() const { return work.bytes / bandwidth; }
  double roofline_seconds() const {
    return std::max(compute_seconds(), memory_seconds());
  }

  double seconds;
  int64_t runs;
  Work work;
  double peak;
  double bandwidth;
  int64_t activation_bytes;
  double sent_bytes;
  double graph_seconds;
};

// After a warm-up, alternates runs with samples of the ceilings, for at least
// `least_seconds` and five runs. The ceilings of `ranks`, if any, add up.
absl::StatusOr<Measurement> Measure(Context& context, Workload& workload,
                                    int64_t tokens, Ceilings& ceilings,
                                    double least_seconds,
                                    Ranks* ranks = nullptr);

}  // namespace moe::bench

#endif  // TOOLS_BENCH_MEASURE_H_

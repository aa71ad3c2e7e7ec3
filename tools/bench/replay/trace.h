// Models a machine with more cores than this one. A TracingExecutor claims any
// number of workers, so that work is cut up as it would be for them, but runs
// and times the tasks one after another. Replay then hands them out as the
// thread pool does.
//
// The model has equal cores, which share no memory bandwidth and no cache.

#ifndef TOOLS_BENCH_REPLAY_TRACE_H_
#define TOOLS_BENCH_REPLAY_TRACE_H_

#include <cstdint>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "moe/base/executor.h"
#include "tools/bench/stopwatch.h"

namespace moe::bench {

// Some serial work, then tasks. Times are in seconds.
struct Stage {
  double Work() const;

  double serial = 0;
  std::vector<double> tasks;
};

// The last stage has no tasks.
using Trace = std::vector<Stage>;

class TracingExecutor final : public Executor {
 public:
  explicit TracingExecutor(int workers) : workers_(workers) {}

  int workers() const override { return workers_; }
  void Run(int64_t count, Task task) override;

  Trace Record(absl::FunctionRef<void()> job);

 private:
  int workers_;
  Trace trace_;
  Stopwatch serial_;
};

// The median of each time, in traces of the same job.
Trace MedianOf(std::span<const Trace> traces);

// What the pool adds. The defaults are assumed, not measured.
struct PoolCosts {
  double fork_and_join = 3e-6;
  // Claims take turns, since they move one cache line from core to core.
  double claim = 100e-9;
};

// How long the stage takes if each free worker claims the next task.
double Replay(const Stage& stage, int workers, const PoolCosts& costs = {});

}  // namespace moe::bench

#endif  // TOOLS_BENCH_REPLAY_TRACE_H_

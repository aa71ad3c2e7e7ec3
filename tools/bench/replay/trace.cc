#include "tools/bench/replay/trace.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <span>
#include <utility>
#include <vector>

namespace moe::bench {

double Stage::Work() const {
  return std::accumulate(tasks.begin(), tasks.end(), serial);
}

void TracingExecutor::Run(int64_t count, Task task) {
  const double serial = serial_.Seconds();
  Stage& stage = trace_.emplace_back(serial, std::vector<double>(count));
  for (int64_t i = 0; i < count; ++i) {
    const Stopwatch stopwatch;
    // As one worker, whose scratch memory then stays in cache as each would.
    task(i, 0);
    stage.tasks[i] = stopwatch.Seconds();
  }
  serial_ = {};
}

Trace TracingExecutor::Record(absl::FunctionRef<void()> job) {
  trace_.clear();
  serial_ = {};
  job();
  trace_.push_back({serial_.Seconds()});
  return std::exchange(trace_, {});
}

Trace MedianOf(std::span<const Trace> traces) {
  const auto median = [&](const auto& time_in) {
    std::vector<double> samples;
    for (const Trace& trace : traces) samples.push_back(time_in(trace));
    return Median(samples);
  };
  Trace result = traces.front();
  for (size_t s = 0; s < result.size(); ++s) {
    result[s].serial = median([&](const Trace& t) { return t.at(s).serial; });
    for (size_t i = 0; i < result[s].tasks.size(); ++i) {
      result[s].tasks[i] =
          median([&](const Trace& t) { return t.at(s).tasks.at(i); });
    }
  }
  return result;
}

double Replay(const Stage& stage, int workers, const PoolCosts& costs) {
  if (workers == 1 || stage.tasks.size() <= 1) return stage.Work();
  std::vector<double> free_at(workers);
  double claimed_at = 0;
  for (const double seconds : stage.tasks) {
    double& worker = *std::ranges::min_element(free_at);
    claimed_at = std::max(claimed_at, worker) + costs.claim;
    worker = claimed_at + seconds;
  }
  return stage.serial + costs.fork_and_join + std::ranges::max(free_at);
}

}  // namespace moe::bench

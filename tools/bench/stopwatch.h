// Wall-clock time, and the median of several samples.

#ifndef TOOLS_BENCH_STOPWATCH_H_
#define TOOLS_BENCH_STOPWATCH_H_

#include <algorithm>
#include <chrono>
#include <vector>

namespace moe::bench {

class Stopwatch {
 public:
  double Seconds() const {
    return std::chrono::duration<double>(std::chrono::steady_clock::now() -
                                         start_)
        .count();
  }

 private:
  std::chrono::steady_clock::time_point start_ =
      std::chrono::steady_clock::now();
};

// `samples` is not empty.
inline double Median(std::vector<double> samples) {
  std::ranges::sort(samples);
  return (samples[samples.size() / 2] + samples[(samples.size() - 1) / 2]) / 2;
}

}  // namespace moe::bench

#endif  // TOOLS_BENCH_STOPWATCH_H_

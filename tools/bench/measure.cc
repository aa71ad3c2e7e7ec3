#include "tools/bench/measure.h"

#include <cstdint>
#include <vector>

#include "moe/base/status.h"
#include "tools/bench/stopwatch.h"

namespace moe::bench {

absl::StatusOr<Measurement> Measure(Context& context, Workload& workload,
                                    int64_t tokens, Ceilings& ceilings,
                                    const Format& format,
                                    double least_seconds) {
  // Scratch memory settles in the first run and is first touched in the second.
  constexpr int kWarmUpRuns = 2;
  constexpr size_t kLeastRounds = 5;
  constexpr double kRoundSeconds = 0.03;
  for (int i = 0; i < kWarmUpRuns; ++i)
    MOE_RETURN_IF_ERROR(workload.Run(context, tokens).status());

  std::vector<double> seconds;
  std::vector<double> operations;
  std::vector<double> bytes;
  std::vector<double> peaks;
  std::vector<double> bandwidths;
  int64_t activation_bytes = 0;
  for (const Stopwatch all;
       peaks.size() < kLeastRounds || all.Seconds() < least_seconds;) {
    bandwidths.push_back(ceilings.SampleBandwidth());
    peaks.push_back(ceilings.SamplePeak(format));
    const Stopwatch round;
    do {
      MOE_ASSIGN_OR_RETURN(const RunResult run, workload.Run(context, tokens));
      seconds.push_back(run.seconds);
      operations.push_back(run.work.operations);
      bytes.push_back(run.work.bytes);
      activation_bytes = run.activation_bytes;
    } while (round.Seconds() < kRoundSeconds);
  }
  return Measurement{
      Median(seconds), std::ssize(seconds), {Median(operations), Median(bytes)},
      Median(peaks),   Median(bandwidths),  activation_bytes};
}

}  // namespace moe::bench

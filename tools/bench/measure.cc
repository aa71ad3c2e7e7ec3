#include "tools/bench/measure.h"

#include <array>
#include <cstdint>
#include <vector>

#include "moe/base/status.h"
#include "tools/bench/stopwatch.h"

namespace moe::bench {

absl::StatusOr<Measurement> Measure(Context& context, Workload& workload,
                                    int64_t tokens, Ceilings& ceilings,
                                    double least_seconds, Ranks* ranks) {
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
  std::vector<double> sent;
  std::vector<double> replays;
  const Stopwatch all;
  for (bool more_rounds = true; more_rounds;) {
    std::array sample = {ceilings.SampleBandwidth(), ceilings.SamplePeak()};
    MOE_RETURN_IF_ERROR(SumOverRanks(ranks, "the ceilings", sample));
    bandwidths.push_back(sample[0]);
    peaks.push_back(sample[1]);
    const Stopwatch round;
    for (bool more_runs = true; more_runs;) {
      MOE_ASSIGN_OR_RETURN(const RunResult run, workload.Run(context, tokens));
      seconds.push_back(run.seconds);
      operations.push_back(run.work.operations);
      bytes.push_back(run.work.bytes);
      sent.push_back(run.sent_bytes);
      replays.push_back(run.graph_seconds);
      activation_bytes = run.activation_bytes;
      MOE_ASSIGN_OR_RETURN(
          more_runs,
          OnAnyRank(ranks, "the next run", round.Seconds() < kRoundSeconds));
    }
    MOE_ASSIGN_OR_RETURN(more_rounds,
                         OnAnyRank(ranks, "the next round",
                                   peaks.size() < kLeastRounds ||
                                       all.Seconds() < least_seconds));
  }
  return Measurement{
      Median(seconds), std::ssize(seconds), {Median(operations), Median(bytes)},
      Median(peaks),   Median(bandwidths),  activation_bytes,
      Median(sent),    Median(replays)};
}

}  // namespace moe::bench

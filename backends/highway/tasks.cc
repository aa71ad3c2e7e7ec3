#include "backends/highway/tasks.h"

#include <algorithm>
#include <cstdint>
#include <span>

namespace moe {

std::span<const int64_t> SplitIntoShrinkingTasks(
    Context& context, int64_t jobs, int64_t panels, int64_t panel_bytes,
    absl::FunctionRef<int64_t(int64_t job)> rows_of) {
  // A thread that runs at a quarter of the others' speed still ends in time.
  const int64_t shares = int64_t{4} * context.workers();
  const std::span<int64_t> starts =
      context.scratch().Allocate<int64_t>(jobs * panels + 1);
  int64_t left = 0;
  for (int64_t job = 0; job < jobs; ++job)
    left += panels * PanelCost(panel_bytes, rows_of(job));
  // Threads take turns to claim a task. Many would queue for the shortest ones.
  constexpr int64_t kClaimsPerLeastTask = 6;
  const int64_t least = std::clamp(
      left / shares, kLeastTaskCost,
      kLeastTaskCost * CeilDiv(context.workers(), kClaimsPerLeastTask));
  int64_t wanted = 0;  // What the last task can still take.
  int64_t tasks = 0;
  int64_t pieces = 0;
  for (int64_t job = 0; job < jobs; ++job) {
    const int64_t cost = PanelCost(panel_bytes, rows_of(job));
    for (const int64_t end = pieces + panels; pieces < end;) {
      if (wanted < cost) {
        starts[tasks++] = pieces;
        wanted = std::max({left / shares, least, cost});
      }
      const int64_t taken = std::min(wanted / cost, end - pieces);
      pieces += taken;
      wanted -= taken * cost;
      left -= taken * cost;
    }
  }
  starts[tasks] = pieces;
  return starts.first(tasks + 1);
}

}  // namespace moe

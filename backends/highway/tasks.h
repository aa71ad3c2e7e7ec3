// Cutting a stage into tasks for the threads. A stage is some jobs with the
// same number of panels each. A piece is one panel of one job, and pieces are
// numbered job by job.

#ifndef BACKENDS_HIGHWAY_TASKS_H_
#define BACKENDS_HIGHWAY_TASKS_H_

#include <algorithm>
#include <cstdint>
#include <span>

#include "absl/functional/function_ref.h"
#include "moe/base/context.h"

namespace moe {

// Costs are in bytes of weights times rows. Fetching weights from memory takes
// about as long as multiplying this many rows by them.
inline constexpr int64_t kFetchCostInRows = 16;
// About a microsecond: less is not worth handing to another thread.
inline constexpr int64_t kLeastTaskCost = 512 << 10;

inline int64_t PanelCost(int64_t panel_bytes, int64_t rows) {
  return panel_bytes * std::max(rows, kFetchCostInRows);
}

// Each task takes a share of what is left, so the last ones are small and the
// threads finish together. Returns the first piece of each task and then the
// number of pieces, in the context's scratch memory.
std::span<const int64_t> SplitIntoShrinkingTasks(
    Context& context, int64_t jobs, int64_t panels, int64_t panel_bytes,
    absl::FunctionRef<int64_t(int64_t job)> rows_of);

struct PanelRange {
  int64_t first;
  int64_t end;
};

// Calls body(job, range) for the pieces [begin, end).
template <typename Body>
void ForEachPanelRange(int64_t begin, int64_t end, int64_t panels,
                       const Body& body) {
  for (int64_t job = begin / panels; job * panels < end; ++job) {
    body(job, PanelRange{std::max<int64_t>(begin - job * panels, 0),
                         std::min(end - job * panels, panels)});
  }
}

}  // namespace moe

#endif  // BACKENDS_HIGHWAY_TASKS_H_

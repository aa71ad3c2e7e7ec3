// For a Parameter's Store: walks its rows in the ranges that a source takes.

#ifndef MOE_PARAMETERS_ROW_RANGES_H_
#define MOE_PARAMETERS_ROW_RANGES_H_

#include <algorithm>
#include <cstdint>

#include "absl/status/status.h"
#include "moe/base/context.h"
#include "moe/parameters/parameter.h"

namespace moe {

// Calls body(range, worker), which returns a status, from several threads.
template <typename Body>
absl::Status ForEachRange(Context& context, const ParameterSpec& spec,
                          const Body& body) {
  constexpr int64_t kRows = Parameter::kMostRowsAtOnce;
  const int64_t ranges = CeilDiv(spec.rows(), kRows);
  return context.TryTasks(
      spec.groups() * ranges, [&](int64_t task, int worker) {
        const int64_t first = task % ranges * kRows;
        return body(RowRange{task / ranges, first,
                             std::min(kRows, spec.rows() - first)},
                    worker);
      });
}

}  // namespace moe

#endif  // MOE_PARAMETERS_ROW_RANGES_H_

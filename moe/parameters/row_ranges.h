// For a Parameter's Store: walks its rows in the ranges that a source takes.

#ifndef MOE_PARAMETERS_ROW_RANGES_H_
#define MOE_PARAMETERS_ROW_RANGES_H_

#include <cstdint>

#include "absl/status/status.h"
#include "moe/base/context.h"
#include "moe/parameters/parameter.h"

namespace moe {

// Calls body(range, worker), which returns a status, from several threads.
template <typename Body>
absl::Status ForEachRange(Context& context, const ParameterSpec& spec,
                          const Body& body) {
  return context.TryTasks(spec.ranges(), [&](int64_t task, int worker) {
    return body(spec.Range(task), worker);
  });
}

}  // namespace moe

#endif  // MOE_PARAMETERS_ROW_RANGES_H_

// Where parallel work runs. A host program with threads of its own can
// implement this interface to lend them.

#ifndef MOE_BASE_EXECUTOR_H_
#define MOE_BASE_EXECUTOR_H_

#include <cstdint>

#include "absl/functional/function_ref.h"

namespace moe {

class Executor {
 public:
  using Task = absl::FunctionRef<void(int64_t task, int worker)>;

  virtual ~Executor() = default;

  virtual int workers() const = 0;

  // Runs tasks 0 to count - 1, handing them out in order, and returns when all
  // are done. No two running tasks have the same `worker`, which is below
  // workers(). A task must not throw or call Run.
  virtual void Run(int64_t count, Task task) = 0;
};

}  // namespace moe

#endif  // MOE_BASE_EXECUTOR_H_

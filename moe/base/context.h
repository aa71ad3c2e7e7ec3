// What a call needs besides the layer: threads and scratch memory.
//
// A context serves one call at a time. Use one for all the layers of a model,
// and one for each thread that calls layers concurrently.

#ifndef MOE_BASE_CONTEXT_H_
#define MOE_BASE_CONTEXT_H_

#include <algorithm>
#include <cstdint>
#include <memory>
#include <span>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "moe/base/arena.h"
#include "moe/base/executor.h"

namespace moe {

class Context {
 public:
  // With a pool of its own. 0 threads means all the CPUs that we may use.
  explicit Context(int threads = 0);
  explicit Context(std::shared_ptr<Executor> executor)
      : executor_(std::move(executor)) {}

  Arena& scratch() { return scratch_; }
  Executor& executor() const { return *executor_; }
  int workers() const { return executor_->workers(); }

  // Calls `body` on ranges that cover [0, count). `cost` is the rough number
  // of elements that one item touches; a small job stays on this thread.
  void ForRanges(int64_t count, int64_t cost,
                 absl::FunctionRef<void(int64_t begin, int64_t end, int worker)>
                     body) const;

  // Runs tasks that may fail or allocate. Returns the error of the first task,
  // by index, that failed; later tasks may be skipped.
  absl::Status TryTasks(
      int64_t count,
      absl::FunctionRef<absl::Status(int64_t task, int worker)> task) const;

 private:
  std::shared_ptr<Executor> executor_;
  Arena scratch_;
};

// Scratch memory of `count` elements for each worker, on separate cache lines.
template <typename T>
class PerWorker {
 public:
  PerWorker(Context& context, int64_t count)
      : count_(count),
        stride_(RoundUp(count, kCacheLine)),
        all_(context.scratch().Allocate<T>(stride_ * context.workers())) {}

  std::span<T> operator[](int worker) const {
    return all_.subspan(worker * stride_, count_);
  }

 private:
  int64_t count_;
  int64_t stride_;
  std::span<T> all_;
};

}  // namespace moe

#endif  // MOE_BASE_CONTEXT_H_

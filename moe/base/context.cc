#include "moe/base/context.h"

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <utility>

#include "moe/base/status.h"
#include "moe/base/thread_pool.h"

namespace moe {

Context::Context(int threads)
    : executor_(std::make_shared<ThreadPool>(threads)) {}

void Context::ForRanges(
    int64_t count, int64_t cost,
    absl::FunctionRef<void(int64_t, int64_t, int)> body) const {
  constexpr int64_t kTaskCost = 16 << 10;  // A few microseconds.
  constexpr int64_t kTasksPerWorker = 8;
  const int64_t tasks = std::min(
      {count, CeilDiv(count * cost, kTaskCost), kTasksPerWorker * workers()});
  if (tasks == 1) {
    body(0, count, 0);
    return;
  }
  executor_->Run(tasks, [&](int64_t task, int worker) {
    body(count * task / tasks, count * (task + 1) / tasks, worker);
  });
}

absl::Status Context::TryTasks(
    int64_t count, absl::FunctionRef<absl::Status(int64_t, int)> task) const {
  std::mutex mutex;
  std::atomic<int64_t> first_failure = count;
  absl::Status result;
  executor_->Run(count, [&](int64_t index, int worker) {
    if (index > first_failure) return;
    absl::Status status = CatchOutOfMemory([&] { return task(index, worker); });
    if (status.ok()) return;
    const std::lock_guard lock(mutex);
    if (index < first_failure) {
      first_failure = index;
      result = std::move(status);
    }
  });
  return result;
}

}  // namespace moe

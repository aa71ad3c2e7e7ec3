// The default executor. The caller works too, and waits for the tasks rather
// than for the threads, so a thread that the system has not scheduled delays
// nothing. Threads spin between the stages of a call and then sleep, and a
// stage wakes no more of them than it has tasks.
//
// Concurrent callers take turns. The child of a fork starts new threads.
//
// Highway's pool either spins for ever or pays a wake-up for every stage, and
// its barrier needs every thread to arrive.

#ifndef MOE_BASE_THREAD_POOL_H_
#define MOE_BASE_THREAD_POOL_H_

#include <atomic>
#include <cstdint>

#include "moe/base/executor.h"

namespace moe {

class ThreadPool final : public Executor {
 public:
  // `threads` includes the caller. 0 means AvailableCpus().
  explicit ThreadPool(int threads);
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool() override;

  int workers() const override { return workers_; }
  void Run(int64_t count, Task task) override;

 private:
  class Crew;

  int workers_;
  std::atomic<Crew*> crew_;  // Owned, but abandoned after a fork.
};

}  // namespace moe

#endif  // MOE_BASE_THREAD_POOL_H_

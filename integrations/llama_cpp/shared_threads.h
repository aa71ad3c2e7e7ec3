// Runs moekit's tasks on the OpenMP threads that ggml computes with, so that
// there is no second pool to compete with them.

#ifndef INTEGRATIONS_LLAMA_CPP_SHARED_THREADS_H_
#define INTEGRATIONS_LLAMA_CPP_SHARED_THREADS_H_

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "integrations/llama_cpp/host.h"
#include "moe/base/executor.h"

namespace moe::ggml {

class SharedThreads final : public Executor {
 public:
  int workers() const override { return workers_; }
  void set_workers(int count) { workers_ = std::max(count, 1); }

  void Run(int64_t count, Task task) override {
    std::atomic<int> workers = 0;
    std::atomic<int64_t> next = 0;
    auto work = [&] {
      const int worker = workers++;
      for (int64_t index = next++; index < count; index = next++)
        task(index, worker);
    };
    if (count <= 1 || workers_ == 1) return work();
    // Always the whole team: OpenMP ends the threads that a smaller one omits.
    TheHost().parallel(
        [](void* body) { (*static_cast<decltype(work)*>(body))(); }, &work,
        workers_, 0);
  }

 private:
  int workers_ = TheHost().usual_threads();
};

}  // namespace moe::ggml

#endif  // INTEGRATIONS_LLAMA_CPP_SHARED_THREADS_H_

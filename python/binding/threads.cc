#include "python/binding/threads.h"

#include <dlfcn.h>

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>

#include "moe/base/executor.h"
#include "moe/base/system.h"

namespace moe::python {
namespace {

const int kForksAtLoad = ForkCount();

// What `#pragma omp parallel` compiles to. The GNU, LLVM and Intel runtimes all
// export it.
using GompParallel = void (*)(void (*body)(void*), void* argument,
                              unsigned threads, unsigned flags);

// That of the runtime which PyTorch is linked to, and may have loaded
// privately.
GompParallel FindParallel() {
  void* torch = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
  if (torch == nullptr) return nullptr;
  return reinterpret_cast<GompParallel>(dlsym(torch, "GOMP_parallel"));
}

class OpenMpExecutor final : public Executor {
 public:
  OpenMpExecutor(GompParallel parallel, int threads)
      : parallel_(parallel), threads_(threads) {}

  int workers() const override { return threads_; }

  void Run(int64_t count, Task task) override {
    Job job{count, task};
    if (count <= 1 || threads_ == 1) {
      Work(&job);
    } else {
      // Always the whole team: the runtime ends the threads that sit one out.
      parallel_(Work, &job, threads_, 0);
    }
  }

 private:
  struct Job {
    int64_t count;
    Task task;
    std::atomic<int64_t> next = 0;
    std::atomic<int> workers = 0;
  };

  static void Work(void* argument) {
    Job& job = *static_cast<Job*>(argument);
    const int worker = job.workers++;
    for (int64_t i = job.next++; i < job.count; i = job.next++)
      job.task(i, worker);
  }

  GompParallel parallel_;
  int threads_;
};

}  // namespace

Context& OwnThreads(int threads) {
  thread_local std::map<int, Context> contexts;
  return contexts.try_emplace(threads, threads).first->second;
}

Context& HostThreads(int threads) {
  static const GompParallel parallel = FindParallel();
  if (parallel == nullptr || ForkCount() != kForksAtLoad)
    return OwnThreads(threads);
  thread_local std::unique_ptr<Context> context;
  if (context == nullptr || context->workers() != threads) {
    context = std::make_unique<Context>(
        std::make_shared<OpenMpExecutor>(parallel, threads));
  }
  return *context;
}

}  // namespace moe::python

#include "moe/base/thread_pool.h"

#include <atomic>
#include <chrono>
#include <cstdint>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#include "hwy/cache_control.h"
#include "moe/base/buffer.h"
#include "moe/base/system.h"

namespace moe {
namespace {

// Longer than the serial work between two stages, and several wake-ups' worth.
constexpr std::chrono::microseconds kSpinTime{200};

// Returns whether `ready` came true within kSpinTime. Yields now and then, in
// case the thread that it waits for needs this core.
template <typename Ready>
bool SpinUntil(const Ready& ready) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    for (int i = 0; i < 64; ++i) {
      if (ready()) return true;
      hwy::Pause();
    }
    std::this_thread::yield();
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

}  // namespace

class ThreadPool::Crew {
 public:
  Crew() = default;
  Crew(const Crew&) = delete;
  Crew& operator=(const Crew&) = delete;

  ~Crew() {
    stopping_ = true;
    Announce(std::ssize(threads_));
    for (std::thread& thread : threads_) thread.join();
  }

  bool lost_in_fork() const { return forks_ != ForkCount(); }

  void Run(int workers, int64_t count, const Task& task) {
    const std::lock_guard lock(turn_);
    std::call_once(started_, [&] { Start(workers); });
    task_ = &task;
    count_ = count;
    finished_ = 0;
    unfinished_ = count;
    unclaimed_ = count;
    Announce(count - 1);
    Work(0);
    if (!SpinUntil([&] { return finished_.load() != 0; })) finished_.wait(0);
  }

 private:
  void Start(int workers) {
    threads_.reserve(workers);
    for (int worker = 1; worker < workers; ++worker) {
      try {
        threads_.emplace_back([this, worker] { Serve(worker); });
      } catch (const std::system_error&) {
        return;  // At the system's limit. Any number of threads is correct.
      }
    }
  }

  // Spinning threads see a new round by themselves. Sleepers are woken only to
  // make up `helpers`.
  void Announce(int64_t helpers) {
    ++round_;
    const int64_t asleep = asleep_;
    const int64_t missing = helpers - (std::ssize(threads_) - asleep);
    if (missing >= asleep) return round_.notify_all();
    for (int64_t i = 0; i < missing; ++i) round_.notify_one();
  }

  // A task keeps its job alive from its claim until it is reported as done. So
  // the job is read only after a claim, and a thread reports only once.
  void Work(int worker) {
    if (unclaimed_ <= 0) return;  // A latecomer leaves the line shared.
    int64_t done = 0;
    for (int64_t left = unclaimed_--; left > 0; left = unclaimed_--, ++done)
      (*task_)(count_ - left, worker);
    if (done > 0 && (unfinished_ -= done) == 0) {
      finished_ = 1;
      finished_.notify_one();
    }
  }

  void Serve(int worker) {
    for (uint32_t seen = round_; !stopping_; seen = round_) {
      Work(worker);
      if (SpinUntil([&] { return round_ != seen; })) continue;
      ++asleep_;
      round_.wait(seen);
      --asleep_;
    }
  }

  const int forks_ = ForkCount();
  std::mutex turn_;
  std::once_flag started_;
  std::vector<std::thread> threads_;
  alignas(kCacheLine) std::atomic<uint32_t> round_ = 0;
  std::atomic<bool> stopping_ = false;
  const Task* task_ = nullptr;
  int64_t count_ = 0;
  alignas(kCacheLine) std::atomic<int64_t> unclaimed_ = 0;
  alignas(kCacheLine) std::atomic<int64_t> unfinished_ = 0;
  alignas(kCacheLine) std::atomic<int> asleep_ = 0;
  alignas(kCacheLine) std::atomic<uint32_t> finished_ = 0;
};

ThreadPool::ThreadPool(int threads)
    : workers_(threads > 0 ? threads : AvailableCpus()), crew_(new Crew) {}

ThreadPool::~ThreadPool() {
  if (!crew_.load()->lost_in_fork()) delete crew_.load();
}

void ThreadPool::Run(int64_t count, Task task) {
  if (count <= 1 || workers_ == 1) {
    for (int64_t i = 0; i < count; ++i) task(i, 0);
    return;
  }
  if (Crew* crew = crew_; crew->lost_in_fork()) {
    Crew* fresh = new Crew;
    if (!crew_.compare_exchange_strong(crew, fresh)) delete fresh;
  }
  crew_.load()->Run(workers_, count, task);
}

}  // namespace moe

// What a call needs besides the layer: threads and scratch memory.
//
// A context serves one call at a time. Use one for all the layers of a model,
// and one for each thread that calls layers concurrently.
//
// A layer whose backend runs on a device derives a second context from its
// caller's, with a stream and with scratch memory on that device. That is the
// one that its experts and its backend see.

#ifndef MOE_BASE_CONTEXT_H_
#define MOE_BASE_CONTEXT_H_

#include <algorithm>
#include <cstdint>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "moe/base/arena.h"
#include "moe/base/device.h"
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

  // The stream on which later calls queue a device's work, such as a
  // cudaStream_t. Null is the device's default stream.
  void set_stream(void* handle) { handle_ = handle; }

  // The context for `device` and the stream that is set, or the host's for
  // null. Each has scratch memory of its own, kept as long as the host's.
  Context& On(Device* device);
  Context& host() { return device() == nullptr ? *this : *host_; }
  // Never null: the host has a stream too.
  Stream* stream() const;
  // These are null, or false, in the host's context.
  Device* device() const { return scratch_.device(); }
  bool Capturing() const { return stream()->Capturing(); }
  bool DeviceHolds(const void* address) const {
    return device() != nullptr && device()->Holds(address);
  }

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
  void* handle_ = nullptr;
  std::vector<std::unique_ptr<Context>> on_devices_;
  // Only in a device's context.
  Context* host_ = nullptr;
  std::unique_ptr<Stream> stream_;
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

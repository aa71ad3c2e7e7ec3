#include "python/binding/turn.h"

#include <memory>
#include <mutex>
#include <shared_mutex>
#include <tuple>
#include <utility>

#include "moe/base/status.h"
#include "moe/base/system.h"
#include "python/binding/queue.h"
#include "python/binding/threads.h"

namespace moe::python {
namespace {

Queue* QueueFor(const Place& place) {
  if (!place.stream) return nullptr;
  if (place.device == nullptr) {
    Check(Invalid("the backend \"", place.backend.type,
                  "\" works in main memory, and takes no CUDA tensors"));
  }
  return &Queue::Of(*place.device, *place.stream);
}

Context& ThreadsFor(const Place& place) {
  return place.host_threads > 0 ? HostThreads(place.host_threads)
                                : OwnThreads(place.backend.threads);
}

}  // namespace

std::shared_mutex& Lock::mutex() {
  if (std::exchange(forks_, ForkCount()) != ForkCount()) {
    // A thread that the fork left behind may hold the old one for ever.
    std::ignore = mutex_.release();
    mutex_ = std::make_unique<std::shared_mutex>();
  }
  return *mutex_;
}

Turn::Turn(Lock& lock, Access access, const Place& place)
    : mutex_(lock.mutex()),
      device_(place.device),
      queue_(QueueFor(place)),
      queueing_(queue_ == nullptr ? std::unique_lock<std::mutex>()
                                  : std::unique_lock(queue_->mutex())),
      context_(queue_ == nullptr ? ThreadsFor(place) : queue_->context()),
      scope_(context_.scratch()) {
  if (access == kRead) {
    reading_ = std::shared_lock(mutex_);
  } else {
    writing_ = std::unique_lock(mutex_);
  }
  if (queue_ != nullptr) {
    side().scratch().set_capturing(capturing());
    device_scope_.emplace(side().scratch());
  }
}

}  // namespace moe::python

// What every call from Python begins with: the interpreter lock is released, a
// layer is locked, and a context is chosen.

#ifndef PYTHON_BINDING_TURN_H_
#define PYTHON_BINDING_TURN_H_

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <shared_mutex>

#include "moe/base/context.h"
#include "moe/config/config.h"
#include "python/binding/arrays.h"

namespace moe::python {

class Queue;

// Guards a layer's parameters, and those of the layers that share them.
class Lock {
 public:
  // Needs the interpreter lock.
  std::shared_mutex& mutex();

 private:
  std::unique_ptr<std::shared_mutex> mutex_;
  int forks_ = -1;
};

// Where a call runs: on so many of PyTorch's threads or, if that is 0, as the
// backend's config says; and, if its arrays are on a GPU, on a stream there.
struct Place {
  const BackendConfig& backend;
  Device* device;
  int host_threads = 0;
  std::optional<uintptr_t> stream = {};
};

class Turn {
 public:
  enum Access : uint8_t { kRead, kWrite };

  Turn(Lock& lock, Access access, const Place& place);
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;

  Context& context() const { return context_; }
  Arena& scratch() const { return context_.scratch(); }

  // Null unless the caller's arrays are on a GPU.
  Queue* queue() const { return queue_; }
  // The context for those arrays.
  Context& side() const {
    return context_.On(queue_ == nullptr ? nullptr : device_);
  }
  bool capturing() const { return side().Capturing(); }

 private:
  std::shared_mutex& mutex_;
  Device* device_;
  Queue* queue_;
  Unlocked unlocked_;
  std::unique_lock<std::mutex> queueing_;
  std::shared_lock<std::shared_mutex> reading_;
  std::unique_lock<std::shared_mutex> writing_;
  Context& context_;
  Arena::Scope scope_;
  std::optional<Arena::Scope> device_scope_;
};

}  // namespace moe::python

#endif  // PYTHON_BINDING_TURN_H_

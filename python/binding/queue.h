// What the calls on one stream of a GPU share, from whichever thread. The
// stream orders their work, so one's memory is free for the next at once, and
// none of it need be freed, which would wait for the GPU. Never destroyed, as
// graphs may refer to it.

#ifndef PYTHON_BINDING_QUEUE_H_
#define PYTHON_BINDING_QUEUE_H_

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "moe/base/context.h"
#include "moe/layer/cache.h"

namespace moe::python {

class Queue {
 public:
  // These two need the interpreter lock.
  static Queue& Of(Device& device, uintptr_t stream);
  static void FreeSpareCaches();

  explicit Queue(uintptr_t stream) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): Python has it as a number.
    context_.set_stream(reinterpret_cast<void*>(stream));
  }

  // Guards the context.
  std::mutex& mutex() { return mutex_; }
  Context& context() { return context_; }

  std::unique_ptr<Cache> TakeCache(Cache::Keep keep);
  void GiveBack(Cache::Keep keep, std::unique_ptr<Cache> cache);

 private:
  std::mutex mutex_;
  Context context_;
  std::mutex spare_mutex_;
  std::map<Cache::Keep, std::vector<std::unique_ptr<Cache>>> spare_;
};

}  // namespace moe::python

#endif  // PYTHON_BINDING_QUEUE_H_

// A processor with memory of its own, such as a GPU, and the queues of work on
// it. The host must never read or write through a device's addresses.
//
// Like allocation, these calls fail by throwing: DeviceFailure, which public
// entry points turn into a status.

#ifndef MOE_BASE_DEVICE_H_
#define MOE_BASE_DEVICE_H_

#include <cstdint>
#include <memory>

#include "moe/base/tensor.h"

namespace moe {

// Work runs in the order in which it was queued; on the host's stream, at once.
// For one thread at a time.
class Stream {
 public:
  virtual ~Stream() = default;

  // Between tensors of one type and shape. If either is in main memory, waits
  // until the copy is done.
  virtual void Copy(ConstTensor from, Tensor to) = 0;
  virtual void Copy(const void* from, void* to, int64_t bytes) = 0;
  virtual void FillWithZeros(Tensor tensor) = 0;

  // Returns when all that was queued is done.
  virtual void Wait() = 0;

  // Whether work is being recorded in a graph, to run later, instead of queued.
  virtual bool Capturing() const = 0;
};

// Lives as long as the process. Thread-safe. One that runs layers is an
// Accelerator, of moe/device/accelerator.h.
class Device {
 public:
  virtual ~Device() = default;

  // Uninitialised, and aligned to kAlignment.
  virtual void* Allocate(int64_t bytes) = 0;
  // Waits for any work that may still use the memory.
  virtual void Free(void* memory) noexcept = 0;
  static constexpr int64_t kAlignment = 256;

  // False for main memory.
  virtual bool Holds(const void* address) const = 0;

  // Waits for the work on every stream, then copies in either direction.
  virtual void Transfer(const void* from, void* to, int64_t bytes) = 0;

  // `handle` is the device's own name for a stream; null is its default one.
  virtual std::unique_ptr<Stream> Open(void* handle) = 0;
};

}  // namespace moe

#endif  // MOE_BASE_DEVICE_H_

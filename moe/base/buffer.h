// Owned, uninitialised memory, aligned to a cache line. Large buffers lie on
// huge pages, without which streaming weights is limited by address
// translation. Construction throws std::bad_alloc, like a std::vector.
// A buffer may instead be in the memory of a device.

#ifndef MOE_BASE_BUFFER_H_
#define MOE_BASE_BUFFER_H_

#include <cstddef>
#include <cstdint>
#include <memory>

namespace moe {

class Device;

inline constexpr int64_t kCacheLine = 64;

class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(int64_t bytes);
  // In main memory if `device` is null.
  Buffer(int64_t bytes, Device* device);

  template <typename T>
  T* As() const {
    return static_cast<T*>(memory_.get());
  }
  int64_t bytes() const { return memory_ ? memory_.get_deleter().bytes : 0; }

 private:
  struct Release {
    void operator()(void* memory) const;
    int64_t bytes;
    Device* device;
  };

  std::unique_ptr<void, Release> memory_;
};

}  // namespace moe

#endif  // MOE_BASE_BUFFER_H_

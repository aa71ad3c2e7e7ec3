// Memory that both the host and a device may use. Each side's copy is allocated
// when it is first asked for, and transferred only when it is out of date. With
// no device it is a plain buffer. Thread-safe.

#ifndef MOE_BASE_MIRROR_H_
#define MOE_BASE_MIRROR_H_

#include <cstdint>
#include <mutex>

#include "moe/base/buffer.h"
#include "moe/base/device.h"

namespace moe {

enum class Side : uint8_t { kHost, kDevice };

class Mirror {
 public:
  enum class Use : uint8_t { kRead, kUpdate, kOverwrite };

  // `borrowed`, if it is not null, serves as the copy on its own side.
  Mirror(int64_t bytes, Device* device, void* borrowed = nullptr);

  // The contents are current until the other side is asked for, to be changed.
  void* On(Side side, Use use);

  // Brings the borrowed memory up to date, for its owner to read or change.
  void Settle();

  bool Borrows(Side side) const {
    const Copy& copy = side == Side::kHost ? host_ : remote_;
    return copy.memory != copy.owned.As<void>();
  }

 private:
  struct Copy {
    void* memory = nullptr;
    Buffer owned;
    bool current = false;
  };

  Copy& CopyOn(Side side) { return side == Side::kHost ? host_ : remote_; }

  int64_t bytes_;
  Device* device_;
  std::mutex mutex_;
  Copy host_;
  Copy remote_;
};

}  // namespace moe

#endif  // MOE_BASE_MIRROR_H_

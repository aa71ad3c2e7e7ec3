// A stack of scratch memory that stops allocating once it has seen its
// largest job. Memory is uninitialised and aligned to a cache line. For one
// thread at a time: allocate before a parallel loop, not inside it.
// An arena may hand out the memory of a device instead of the host's.

#ifndef MOE_BASE_ARENA_H_
#define MOE_BASE_ARENA_H_

#include <cstdint>
#include <span>
#include <vector>

#include "moe/base/buffer.h"
#include "moe/base/tensor.h"

namespace moe {

class Arena {
 public:
  // Gives back, when it ends, all that was allocated during its life.
  class Scope {
   public:
    explicit Scope(Arena& arena) : arena_(arena), mark_(arena.used_) {
      ++arena_.scopes_;
    }
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() {
      --arena_.scopes_;
      arena_.Rewind(mark_);
    }

   private:
    Arena& arena_;
    int64_t mark_;
  };

  Arena() = default;
  explicit Arena(Device* device) : device_(device) {}

  // Null for main memory.
  Device* device() const { return device_; }

  template <typename T>
  std::span<T> Allocate(int64_t count) {
    return {static_cast<T*>(AllocateBytes(count * sizeof(T))),
            static_cast<size_t>(count)};
  }

  // Rows may be padded, so that they do not all fall in the same cache sets.
  Tensor AllocateTensor(DType type, int64_t rows, int64_t cols);

  // Gives back everything.
  void Reset() { Rewind(0); }

  // While this is set, work is being recorded in a graph. The graph may run at
  // any time, so the memory that it gets is not freed before the arena ends.
  void set_capturing(bool capturing) { capturing_ = capturing; }

  // Whether a Scope will give back what is allocated now.
  bool in_scope() const { return scopes_ > 0; }

  // The most that was ever in use at once.
  int64_t peak_bytes() const { return peak_; }

 private:
  struct Block {
    Buffer buffer;
    int64_t offset = 0;
    bool captured = false;
  };

  void* AllocateBytes(int64_t bytes);
  void Rewind(int64_t mark) noexcept;
  void Release(Block block) noexcept;

  Device* device_ = nullptr;
  bool capturing_ = false;
  int scopes_ = 0;
  std::vector<Buffer> retired_;
  Block main_;
  // What did not fit. `main_` grows to hold it when the arena is next empty.
  std::vector<Block> overflow_;
  int64_t used_ = 0;
  int64_t peak_ = 0;
};

}  // namespace moe

#endif  // MOE_BASE_ARENA_H_

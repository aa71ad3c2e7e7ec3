// What a forward pass keeps for its backward pass. Memory is reused from one
// pass to the next.

#ifndef MOE_PLUGIN_SAVED_TENSORS_H_
#define MOE_PLUGIN_SAVED_TENSORS_H_

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "moe/base/arena.h"
#include "moe/base/tensor.h"

namespace moe {

class SavedTensors {
 public:
  // A new, uninitialised tensor. `key` is any address that its owner alone
  // uses, such as `this`.
  Tensor Add(const void* key, DType type, int64_t rows, int64_t cols) {
    return tensors_.emplace_back(key, arena_.AllocateTensor(type, rows, cols))
        .second;
  }

  // `key` was added.
  ConstTensor Get(const void* key) const {
    return std::ranges::find(tensors_, key, &Entry::first)->second;
  }

  void Clear() {
    tensors_.clear();
    arena_.Reset();
    host_arena_.Reset();
  }

  // Main memory, even if the tensors are on a device.
  Arena& host_arena() {
    return arena_.device() == nullptr ? arena_ : host_arena_;
  }
  Arena& arena() { return arena_; }
  const Arena& arena() const { return arena_; }

 private:
  using Entry = std::pair<const void*, Tensor>;

  Arena arena_;
  Arena host_arena_;
  std::vector<Entry> tensors_;
};

}  // namespace moe

#endif  // MOE_PLUGIN_SAVED_TENSORS_H_

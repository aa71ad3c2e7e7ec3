// What the GPU's 16-byte loads ask of a tensor.

#ifndef BACKENDS_CUDA_LAYOUT_H_
#define BACKENDS_CUDA_LAYOUT_H_

#include <cstdint>

#include "moe/base/tensor.h"

namespace moe::cuda {

// The elements that a thread loads at once.
inline constexpr int kVector = 8;

// Whether every row starts a whole number of vectors from an aligned address.
inline bool IsAligned(ConstTensor tensor) {
  return reinterpret_cast<uintptr_t>(tensor.data) % 16 == 0 &&
         tensor.stride % kVector == 0;
}

inline bool Fits(ConstTensor tensor, DType type, int64_t cols) {
  return tensor.type == type && tensor.cols == cols && IsAligned(tensor);
}

// Some of a tensor's columns. Absent if the tensor is.
template <typename Void>
BasicTensor<Void> Columns(BasicTensor<Void> tensor, int64_t first,
                          int64_t count) {
  if (!tensor.present()) return {};
  return {tensor.At(0, first), tensor.type, tensor.rows, count, tensor.stride};
}

}  // namespace moe::cuda

#endif  // BACKENDS_CUDA_LAYOUT_H_

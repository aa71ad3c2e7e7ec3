// Non-owning views of row-major matrices of f32 or bf16.
//
// Shapes throughout the project: T tokens, H model width, I expert width,
// E routed experts, K experts a token, N assignments of a token to an expert.

#ifndef MOE_BASE_TENSOR_H_
#define MOE_BASE_TENSOR_H_

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "hwy/base.h"

namespace moe {

using BFloat16 = hwy::bfloat16_t;

enum class DType : uint8_t { kF32, kBF16 };

constexpr int64_t SizeOf(DType type) { return type == DType::kF32 ? 4 : 2; }

constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t RoundUp(int64_t a, int64_t b) { return CeilDiv(a, b) * b; }

// `Void` is `void` or `const void`. A default view stands for "absent".
template <typename Void>
struct BasicTensor {
  template <typename T>
  using Pointer = std::conditional_t<std::is_const_v<Void>, const T*, T*>;

  BasicTensor() = default;
  BasicTensor(Void* data, DType type, int64_t rows, int64_t cols,
              int64_t stride)
      : data(data), type(type), rows(rows), cols(cols), stride(stride) {}
  BasicTensor(Pointer<float> data, int64_t rows, int64_t cols)
      : BasicTensor(data, DType::kF32, rows, cols, cols) {}
  BasicTensor(Pointer<BFloat16> data, int64_t rows, int64_t cols)
      : BasicTensor(data, DType::kBF16, rows, cols, cols) {}

  // NOLINTNEXTLINE(google-explicit-constructor): like T* to const T*.
  operator BasicTensor<const void>() const
    requires(!std::is_const_v<Void>)
  {
    return {data, type, rows, cols, stride};
  }

  bool present() const { return cols > 0; }

  // The address of an element, of whichever type.
  Void* At(int64_t row, int64_t col = 0) const {
    return static_cast<Pointer<std::byte>>(data) +
           (row * stride + col) * SizeOf(type);
  }
  // Only for f32.
  Pointer<float> Row(int64_t row) const {
    return static_cast<Pointer<float>>(data) + row * stride;
  }

  Void* data = nullptr;
  DType type = DType::kF32;
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t stride = 0;  // Elements from one row to the next.
};

using Tensor = BasicTensor<void>;
using ConstTensor = BasicTensor<const void>;

}  // namespace moe

#endif  // MOE_BASE_TENSOR_H_

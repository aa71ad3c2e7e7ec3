// A stack of matrices of plain floats in memory that someone else owns, with
// any strides: a PyTorch tensor, say.

#ifndef MOE_WEIGHTS_ARRAY_VIEW_H_
#define MOE_WEIGHTS_ARRAY_VIEW_H_

#include <cstddef>
#include <cstdint>

namespace moe {

enum class Scalar : uint8_t { kF32, kBF16, kF16 };

constexpr int64_t SizeOf(Scalar type) { return type == Scalar::kF32 ? 4 : 2; }

struct ArrayView {
  // Where the row lies that a layer calls `row`, of a matrix of `rows`.
  int64_t StoredRow(int64_t row, int64_t rows) const {
    return interleaved ? row % (rows / 2) * 2 + row / (rows / 2) : row;
  }
  const std::byte* At(int64_t group, int64_t stored_row, int64_t col) const {
    return static_cast<const std::byte*>(data) +
           (group * group_stride + stored_row * row_stride + col * col_stride) *
               SizeOf(type);
  }

  // Stores `count` rows from `first` at `values`, `cols` floats each.
  void ReadRows(int64_t group, int64_t first, int64_t count, int64_t rows,
                int64_t cols, float* values) const;

  const void* data = nullptr;
  Scalar type = Scalar::kF32;
  // In elements. The stride of a dimension that a parameter lacks is unused.
  int64_t group_stride = 0;
  int64_t row_stride = 0;
  int64_t col_stride = 1;
  // Gates and ups alternate, where a layer has all the gates first. In a bias,
  // whose outputs are its columns, it is they that alternate.
  bool interleaved = false;
};

// `to` is f32.
void Widen(Scalar type, const void* from, float* to, int64_t count);

}  // namespace moe

#endif  // MOE_WEIGHTS_ARRAY_VIEW_H_

#include "moe/weights/array_view.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "moe/simd/rows.h"
#include "moe/simd/transpose.h"

namespace moe {

void Widen(Scalar type, const void* from, float* to, int64_t count) {
  if (type == Scalar::kF16)
    return HalfToFloat(static_cast<const uint16_t*>(from), to, count);
  ConvertRow(type == Scalar::kF32 ? DType::kF32 : DType::kBF16, from,
             DType::kF32, to, count);
}

void ArrayView::ReadRows(int64_t group, int64_t first, int64_t count,
                         int64_t rows, int64_t cols, float* values) const {
  if (col_stride == 1) {
    for (int64_t i = 0; i < count; ++i) {
      Widen(type, At(group, StoredRow(first + i, rows), 0), values + i * cols,
            cols);
    }
    return;
  }
  constexpr int64_t kSide = 64;
  const int64_t size = SizeOf(type);
  alignas(64) std::byte square[kSide * kSide * sizeof(float)];
  for (int64_t row = 0; row < count; row += kSide) {
    const int64_t height = std::min(kSide, count - row);
    for (int64_t col = 0; col < cols; col += kSide) {
      const int64_t width = std::min(kSide, cols - col);
      if (row_stride == 1 && !interleaved) {
        Transpose(size, At(group, first + row, col), col_stride, width, height,
                  square, kSide);
      } else {
        for (int64_t i = 0; i < height; ++i) {
          const int64_t stored = StoredRow(first + row + i, rows);
          for (int64_t j = 0; j < width; ++j) {
            std::memcpy(square + (i * kSide + j) * size,
                        At(group, stored, col + j), size);
          }
        }
      }
      for (int64_t i = 0; i < height; ++i) {
        Widen(type, square + i * kSide * size, values + (row + i) * cols + col,
              width);
      }
    }
  }
}

}  // namespace moe

#include "moe/pretrained/transpose.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "hwy/highway.h"
#include "moe/base/buffer.h"

HWY_BEFORE_NAMESPACE();
namespace moe::pretrained {
namespace {

// Every CPU's baseline has 128-bit vectors, and memory sets the pace.
namespace hn = hwy::HWY_NAMESPACE;

template <typename T>
constexpr int64_t kSide = 16 / sizeof(T);

// Interleaving the rows of a square's two halves, log2(kSide) times over,
// transposes it.
template <typename T>
HWY_INLINE void TransposeSquare(const T* from, int64_t from_stride, T* to,
                                int64_t to_stride) {
  constexpr int kRows = kSide<T>;
  const hn::CappedTag<T, kRows> d;
  alignas(16) T square[2][kRows][kRows];
  HWY_UNROLL(16)
  for (int i = 0; i < kRows; ++i)
    hn::Store(hn::LoadU(d, from + i * from_stride), d, square[0][i]);
  int now = 0;
  HWY_UNROLL(4)
  for (int round = 1; round < kRows; round *= 2, now ^= 1) {
    HWY_UNROLL(8)
    for (int64_t i = 0; i < kRows / 2; ++i) {
      const auto a = hn::Load(d, square[now][i]);
      const auto b = hn::Load(d, square[now][i + kRows / 2]);
      hn::Store(hn::InterleaveLower(d, a, b), d, square[now ^ 1][2 * i]);
      hn::Store(hn::InterleaveUpper(d, a, b), d, square[now ^ 1][2 * i + 1]);
    }
  }
  HWY_UNROLL(16)
  for (int i = 0; i < kRows; ++i) {
    hn::StoreU(hn::Load(d, square[now][i]), d, to + i * to_stride);
  }
}

template <typename T>
void TransposeAs(const std::byte* from_bytes, int64_t rows, int64_t cols,
                 std::byte* to_bytes) {
  const T* from = reinterpret_cast<const T*>(from_bytes);
  T* to = reinterpret_cast<T*>(to_bytes);
  const int64_t whole_rows = rows / kSide<T> * kSide<T>;
  const int64_t whole_cols = cols / kSide<T> * kSide<T>;
  // A cache line of each row at a time, which is then not needed again.
  constexpr int64_t kStrip = kCacheLine / sizeof(T);
  for (int64_t left = 0; left < whole_cols; left += kStrip) {
    for (int64_t row = 0; row < whole_rows; row += kSide<T>) {
      for (int64_t col = left; col < std::min(whole_cols, left + kStrip);
           col += kSide<T>) {
        TransposeSquare(from + row * cols + col, cols, to + col * rows + row,
                        rows);
      }
    }
  }
  for (int64_t col = 0; col < cols; ++col) {
    for (int64_t row = col < whole_cols ? whole_rows : 0; row < rows; ++row) {
      to[col * rows + row] = from[row * cols + col];
    }
  }
}

}  // namespace

void Transpose(const std::byte* from, int64_t rows, int64_t cols,
               int64_t element_bytes, std::byte* to) {
  switch (element_bytes) {
    case 1:
      return TransposeAs<uint8_t>(from, rows, cols, to);
    case 2:
      return TransposeAs<uint16_t>(from, rows, cols, to);
    case 4:
      return TransposeAs<uint32_t>(from, rows, cols, to);
    default:
      return TransposeAs<uint64_t>(from, rows, cols, to);
  }
}

}  // namespace moe::pretrained
HWY_AFTER_NAMESPACE();

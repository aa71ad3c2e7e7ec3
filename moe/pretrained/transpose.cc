#include "moe/pretrained/transpose.h"

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "hwy/cache_control.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace moe::pretrained {
namespace {

// Every CPU's baseline has 128-bit vectors, and memory sets the pace.
namespace hn = hwy::HWY_NAMESPACE;

template <typename T>
const T* At(const Columns& from, int64_t row, int64_t column) {
  return reinterpret_cast<const T*>(from.first + row * from.row_stride) +
         column * from.step;
}

// A square of kSide elements a side. Interleaving the rows of its two halves,
// log2(kSide) times over, transposes it.
template <typename T, int kSide>
void TransposeSquare(const Columns& from, int64_t row, int64_t column,
                     std::byte* to, int64_t stride) {
  const hn::CappedTag<T, kSide> d;
  alignas(16) T square[2][kSide][kSide];
  HWY_UNROLL(16)
  for (int i = 0; i < kSide; ++i) {
    const T* source = At<T>(from, row + i, column);
    auto values = hn::LoadU(d, source);
    if (from.step == 2) {
      // Starts one early, so as not to read past the last column.
      const auto rest = hn::Reverse2(d, hn::LoadU(d, source + kSide - 1));
      values = hn::ConcatEven(d, rest, values);
    }
    hn::Store(values, d, square[0][i]);
  }
  int now = 0;
  HWY_UNROLL(4)
  for (int round = 1; round < kSide; round *= 2, now ^= 1) {
    HWY_UNROLL(8)
    for (int i = 0; i < kSide / 2; ++i) {
      const auto a = hn::Load(d, square[now][i]);
      const auto b = hn::Load(d, square[now][i + kSide / 2]);
      hn::Store(hn::InterleaveLower(d, a, b), d, square[now ^ 1][2 * i]);
      hn::Store(hn::InterleaveUpper(d, a, b), d, square[now ^ 1][2 * i + 1]);
    }
  }
  HWY_UNROLL(16)
  for (int i = 0; i < kSide; ++i) {
    hn::StoreU(hn::Load(d, square[now][i]), d,
               reinterpret_cast<T*>(to + (column + i) * stride) + row);
  }
}

template <typename T>
void TransposeAs(const Columns& from, std::byte* to, int64_t stride) {
  constexpr int kSide = 16 / sizeof(T);
  constexpr int64_t kRowsAhead = 32;
  const int64_t rows = from.step > 2 ? 0 : from.length / kSide * kSide;
  const int64_t columns = from.count / kSide * kSide;
  for (int64_t row = 0; row < rows; row += kSide) {
    for (int64_t column = 0; column < columns; column += kSide) {
      // Hardware does not follow strides that cross pages.
      for (int i = 0; i < kSide && row + kRowsAhead < rows; ++i) {
        hwy::Prefetch(At<T>(from, row + kRowsAhead + i, column));
      }
      TransposeSquare<T, kSide>(from, row, column, to, stride);
    }
  }
  for (int64_t column = 0; column < from.count; ++column) {
    for (int64_t row = column < columns ? rows : 0; row < from.length; ++row) {
      std::memcpy(to + column * stride + row * sizeof(T),
                  At<T>(from, row, column), sizeof(T));
    }
  }
}

}  // namespace

void Transpose(const Columns& from, std::byte* to, int64_t stride) {
  switch (from.element_bytes) {
    case 1:
      return TransposeAs<uint8_t>(from, to, stride);
    case 2:
      return TransposeAs<uint16_t>(from, to, stride);
    case 4:
      return TransposeAs<uint32_t>(from, to, stride);
    default:
      return TransposeAs<uint64_t>(from, to, stride);
  }
}

}  // namespace moe::pretrained
HWY_AFTER_NAMESPACE();

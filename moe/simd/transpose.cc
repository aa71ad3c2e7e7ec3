#include "moe/simd/transpose.h"

#include <algorithm>
#include <cstdint>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "moe/simd/transpose.cc"
#include "hwy/foreach_target.h"
// Per-target headers follow foreach_target.h.
#include "moe/simd/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moe::HWY_NAMESPACE {
namespace {

// Two perfect shuffles of a square of vectors. As many shuffles as the lane
// count has bits transpose it.
[[maybe_unused]] HWY_INLINE void ShuffleTwice(const uint32_t* from,
                                              int64_t from_stride, uint32_t* to,
                                              int64_t to_stride) {
  const WordTag d;
  const int64_t quarter = LaneCount() / 4;
  HWY_UNROLL(4)
  for (int64_t i = 0; i < quarter; ++i) {
    const Words v0 = hn::LoadU(d, from + i * from_stride);
    const Words v1 = hn::LoadU(d, from + (i + quarter) * from_stride);
    const Words v2 = hn::LoadU(d, from + (i + 2 * quarter) * from_stride);
    const Words v3 = hn::LoadU(d, from + (i + 3 * quarter) * from_stride);
    const Words low02 = hn::InterleaveWholeLower(d, v0, v2);
    const Words low13 = hn::InterleaveWholeLower(d, v1, v3);
    const Words high02 = hn::InterleaveWholeUpper(d, v0, v2);
    const Words high13 = hn::InterleaveWholeUpper(d, v1, v3);
    hn::StoreU(hn::InterleaveWholeLower(d, low02, low13), d,
               to + 4 * i * to_stride);
    hn::StoreU(hn::InterleaveWholeUpper(d, low02, low13), d,
               to + (4 * i + 1) * to_stride);
    hn::StoreU(hn::InterleaveWholeLower(d, high02, high13), d,
               to + (4 * i + 2) * to_stride);
    hn::StoreU(hn::InterleaveWholeUpper(d, high02, high13), d,
               to + (4 * i + 3) * to_stride);
  }
}

HWY_INLINE void TransposeSquare(const uint32_t* from, int64_t from_stride,
                                uint32_t* to, int64_t to_stride) {
  const WordTag d;
#if HWY_TARGET == HWY_AVX2
  // Shuffles across the halves of a vector are slow, so loads do that part.
  const hn::Half<WordTag> half;
  const hn::Repartition<uint64_t, WordTag> pairs;
  HWY_UNROLL(2)
  for (int64_t col = 0; col < 8; col += 4) {
    const auto load = [&](int64_t row) MOE_VECTOR_LAMBDA {
      return hn::Combine(d,
                         hn::LoadU(half, from + (row + 4) * from_stride + col),
                         hn::LoadU(half, from + row * from_stride + col));
    };
    const auto store = [&](Words a, Words b, int64_t row) MOE_VECTOR_LAMBDA {
      const auto u = hn::BitCast(pairs, a), v = hn::BitCast(pairs, b);
      hn::StoreU(hn::BitCast(d, hn::InterleaveLower(pairs, u, v)), d,
                 to + row * to_stride);
      hn::StoreU(hn::BitCast(d, hn::InterleaveUpper(pairs, u, v)), d,
                 to + (row + 1) * to_stride);
    };
    const Words v0 = load(0), v1 = load(1), v2 = load(2), v3 = load(3);
    store(hn::InterleaveLower(d, v0, v1), hn::InterleaveLower(d, v2, v3), col);
    store(hn::InterleaveUpper(d, v0, v1), hn::InterleaveUpper(d, v2, v3),
          col + 2);
  }
#else
  const int64_t lanes = LaneCount();
  if (lanes == 4) return ShuffleTwice(from, from_stride, to, to_stride);
  HWY_ALIGN uint32_t half_done[kMostLanes * kMostLanes];
  ShuffleTwice(from, from_stride, half_done, lanes);
  if (lanes == 16) return ShuffleTwice(half_done, lanes, to, to_stride);
  for (int64_t i = 0; i < lanes / 2; ++i) {
    const Words v0 = hn::Load(d, half_done + i * lanes);
    const Words v1 = hn::Load(d, half_done + (i + lanes / 2) * lanes);
    hn::StoreU(hn::InterleaveWholeLower(d, v0, v1), d, to + 2 * i * to_stride);
    hn::StoreU(hn::InterleaveWholeUpper(d, v0, v1), d,
               to + (2 * i + 1) * to_stride);
  }
#endif
}

void TransposeWords(const uint32_t* from, int64_t from_stride, int64_t rows,
                    int64_t cols, uint32_t* to, int64_t to_stride) {
  const int64_t lanes = LaneCount();
  for (int64_t col = 0; col < cols; col += lanes) {
    for (int64_t row = 0; row < rows; row += lanes) {
      const uint32_t* source = from + row * from_stride + col;
      uint32_t* target = to + col * to_stride + row;
      const int64_t height = std::min(lanes, rows - row);
      const int64_t width = std::min(lanes, cols - col);
      if (height == lanes && width == lanes) {
        TransposeSquare(source, from_stride, target, to_stride);
        continue;
      }
      const WordTag d;
      HWY_ALIGN uint32_t square[kMostLanes * kMostLanes];
      for (int64_t i = 0; i < lanes; ++i) {
        hn::Store(i < height ? LoadSome(d, source + i * from_stride, width)
                             : hn::Zero(d),
                  d, square + i * lanes);
      }
      HWY_ALIGN uint32_t turned[kMostLanes * kMostLanes];
      TransposeSquare(square, lanes, turned, lanes);
      for (int64_t i = 0; i < width; ++i)
        StoreSome(hn::Load(d, turned + i * lanes), d, target + i * to_stride,
                  height);
    }
  }
}

// For elements narrower than a word, and a square with a vector to a side.
// Neighbouring rows are merged into words, which makes a square of words for
// each place in a word.
template <typename T>
HWY_INLINE void TransposeNarrowSquare(const T* from, int64_t from_stride, T* to,
                                      int64_t to_stride) {
  constexpr int kBits = 8 * sizeof(T);
  constexpr int kPerWord = 32 / kBits;
  const WordTag d;
  const hn::Repartition<T, WordTag> narrow;
  const Words element = hn::Set(d, (1U << kBits) - 1);
  HWY_ALIGN uint32_t squares[kPerWord][kMostLanes * kMostLanes];
  for (int64_t i = 0; i < LaneCount(); ++i, from += kPerWord * from_stride) {
    // The square below: no hardware prefetcher follows rows that lie pages
    // apart.
    HWY_UNROLL(4)
    for (int row = 0; row < kPerWord; ++row)
      __builtin_prefetch(from + (kPerWord * LaneCount() + row) * from_stride, 0,
                         2);
    HWY_UNROLL(4)
    for (int place = 0; place < kPerWord; ++place) {
      Words merged = hn::Zero(d);
      HWY_UNROLL(4)
      for (int row = 0; row < kPerWord; ++row) {
        const Words words =
            hn::BitCast(d, hn::LoadU(narrow, from + row * from_stride));
        const Words part =
            hn::And(hn::ShiftRightSame(words, place * kBits), element);
        merged = hn::Or(merged, hn::ShiftLeftSame(part, row * kBits));
      }
      hn::Store(merged, d, squares[place] + i * LaneCount());
    }
  }
  // Every kPerWord-th row lies `to_stride` words on.
  for (int place = 0; place < kPerWord; ++place) {
    TransposeSquare(squares[place], LaneCount(),
                    reinterpret_cast<uint32_t*>(to + place * to_stride),
                    to_stride);
  }
}

template <typename T>
void TransposeAs(const void* from_bytes, int64_t from_stride, int64_t rows,
                 int64_t cols, void* to_bytes, int64_t to_stride) {
  const auto* from = static_cast<const T*>(from_bytes);
  auto* to = static_cast<T*>(to_bytes);
  int64_t whole_rows = 0;
  int64_t whole_cols = 0;
  if constexpr (sizeof(T) < sizeof(uint32_t)) {
    const int64_t side = LaneCount() * int64_t{sizeof(uint32_t) / sizeof(T)};
    whole_rows = rows / side * side;
    whole_cols = cols / side * side;
    for (int64_t row = 0; row < whole_rows; row += side) {
      for (int64_t col = 0; col < whole_cols; col += side) {
        TransposeNarrowSquare(from + row * from_stride + col, from_stride,
                              to + col * to_stride + row, to_stride);
      }
    }
  }
  for (int64_t col = 0; col < cols; ++col) {
    for (int64_t row = col < whole_cols ? whole_rows : 0; row < rows; ++row)
      to[col * to_stride + row] = from[row * from_stride + col];
  }
}

void Transpose(int64_t element_bytes, const void* from, int64_t from_stride,
               int64_t rows, int64_t cols, void* to, int64_t to_stride) {
  switch (element_bytes) {
    case 1:
      return TransposeAs<uint8_t>(from, from_stride, rows, cols, to, to_stride);
    case 2:
      return TransposeAs<uint16_t>(from, from_stride, rows, cols, to,
                                   to_stride);
    case 4:
      return TransposeWords(static_cast<const uint32_t*>(from), from_stride,
                            rows, cols, static_cast<uint32_t*>(to), to_stride);
    default:
      return TransposeAs<uint64_t>(from, from_stride, rows, cols, to,
                                   to_stride);
  }
}

}  // namespace
}  // namespace moe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace moe {

HWY_EXPORT(TransposeWords);
HWY_EXPORT(Transpose);

void TransposeWords(const uint32_t* from, int64_t from_stride, int64_t rows,
                    int64_t cols, uint32_t* to, int64_t to_stride) {
  HWY_DYNAMIC_DISPATCH(TransposeWords)(from, from_stride, rows, cols, to,
                                       to_stride);
}

void Transpose(int64_t element_bytes, const void* from, int64_t from_stride,
               int64_t rows, int64_t cols, void* to, int64_t to_stride) {
  HWY_DYNAMIC_DISPATCH(Transpose)(element_bytes, from, from_stride, rows, cols,
                                  to, to_stride);
}

}  // namespace moe
#endif  // HWY_ONCE

#include "backends/highway/kernels/rearrange.h"

#include <algorithm>
#include <cstdint>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/highway/kernels/rearrange.cc"
#include "hwy/foreach_target.h"
// Per-target headers follow foreach_target.h.
#include "moe/simd/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moe::HWY_NAMESPACE {
namespace {

// Two perfect shuffles of a square of vectors. As many shuffles as the lane
// count has bits transpose it.
HWY_INLINE void ShuffleTwice(const uint32_t* from, int64_t from_stride,
                             uint32_t* to, int64_t to_stride) {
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

// Stores load(column, lanes) for each vector of one step of each panel.
template <typename Load>
HWY_INLINE void StoreStep(int64_t cols, int64_t panels, uint32_t* out,
                          int64_t panel_stride, const Load& load) {
  const WordTag d;
  for (int64_t start = 0; start < panels * kPanel;
       start += kPanel, out += panel_stride) {
    if (start + kPanel <= cols) {
      HWY_UNROLL(4)
      for (int64_t i = 0; i < kPanel; i += LaneCount())
        hn::Store(load(start + i, LaneCount()), d, out + i);
    } else {
      for (int64_t i = 0; i < kPanel; i += LaneCount()) {
        hn::Store(load(start + i,
                       std::clamp<int64_t>(cols - start - i, 0, LaneCount())),
                  d, out + i);
      }
    }
  }
}

int64_t RowsToPanels(const RowList& list, int64_t first_col, int64_t panels,
                     Arithmetic arithmetic, uint32_t* out,
                     int64_t panel_stride) {
  const WordTag d;
  const RowList rows = list;  // A copy, which the stores cannot alias.
  const int64_t cols = rows.tensor.cols - first_col;
  if (arithmetic == Arithmetic::kF32) {
    for (int64_t r = 0; r < rows.count; ++r) {
      const void* row = rows.At(r, first_col);
      StoreStep(cols, panels, out + r * kPanel, panel_stride,
                [&](int64_t i, int64_t lanes) MOE_VECTOR_LAMBDA {
                  return hn::BitCast(
                      d, LoadFloats(rows.tensor.type, row, i, lanes));
                });
    }
    return rows.count;
  }
  const hn::Rebind<uint16_t, FloatTag> narrow;
  for (int64_t r = 0; r < rows.count; r += 2) {
    const bool paired = r + 1 < rows.count;
    const auto* even = static_cast<const uint16_t*>(rows.At(r, first_col));
    const auto* odd =
        paired ? static_cast<const uint16_t*>(rows.At(r + 1, first_col)) : even;
    const Words odd_mask = hn::Set(d, paired ? ~0U : 0U);
    StoreStep(cols, panels, out + r / 2 * kPanel, panel_stride,
              [&](int64_t i, int64_t lanes) MOE_VECTOR_LAMBDA {
                return hn::OrAnd(
                    hn::PromoteTo(d, LoadSome(narrow, even + i, lanes)),
                    hn::ShiftLeft<16>(
                        hn::PromoteTo(d, LoadSome(narrow, odd + i, lanes))),
                    odd_mask);
              });
  }
  return CeilDiv(rows.count, 2);
}

}  // namespace
}  // namespace moe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace moe {

HWY_EXPORT(TransposeWords);
HWY_EXPORT(RowsToPanels);

void TransposeWords(const uint32_t* from, int64_t from_stride, int64_t rows,
                    int64_t cols, uint32_t* to, int64_t to_stride) {
  HWY_DYNAMIC_DISPATCH(TransposeWords)(from, from_stride, rows, cols, to,
                                       to_stride);
}

int64_t RowsToPanels(const RowList& rows, int64_t first_col, int64_t panels,
                     Arithmetic arithmetic, uint32_t* out,
                     int64_t panel_stride) {
  return HWY_DYNAMIC_DISPATCH(RowsToPanels)(rows, first_col, panels, arithmetic,
                                            out, panel_stride);
}

}  // namespace moe
#endif  // HWY_ONCE

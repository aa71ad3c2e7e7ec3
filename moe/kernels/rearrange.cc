#include "moe/kernels/rearrange.h"

#include <algorithm>
#include <cstdint>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "moe/kernels/rearrange.cc"
#include "hwy/foreach_target.h"
// Per-target headers follow foreach_target.h.
#include "moe/simd/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moe::HWY_NAMESPACE {
namespace {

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
                     DType type, uint32_t* out, int64_t panel_stride) {
  const WordTag d;
  const RowList rows = list;  // A copy, which the stores cannot alias.
  const int64_t cols = rows.tensor.cols - first_col;
  if (type == DType::kF32) {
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

HWY_EXPORT(RowsToPanels);

int64_t RowsToPanels(const RowList& rows, int64_t first_col, int64_t panels,
                     DType type, uint32_t* out, int64_t panel_stride) {
  return HWY_DYNAMIC_DISPATCH(RowsToPanels)(rows, first_col, panels, type, out,
                                            panel_stride);
}

}  // namespace moe
#endif  // HWY_ONCE

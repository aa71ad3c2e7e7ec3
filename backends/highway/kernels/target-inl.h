// The width of a tile on the current SIMD target.

#if defined(BACKENDS_HIGHWAY_KERNELS_TARGET_INL_H_) == \
    defined(HWY_TARGET_TOGGLE)
#ifdef BACKENDS_HIGHWAY_KERNELS_TARGET_INL_H_
#undef BACKENDS_HIGHWAY_KERNELS_TARGET_INL_H_
#else
#define BACKENDS_HIGHWAY_KERNELS_TARGET_INL_H_
#endif

#include <cstdint>

#include "backends/highway/kernels/panel.h"
#include "moe/simd/instructions-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moe::HWY_NAMESPACE {

inline constexpr int kTileVectors = HWY_REGISTERS >= 32 ? 4 : 2;

// The columns of a panel that one tile covers.
HWY_INLINE HWY_LANES_CONSTEXPR int64_t StripWidth() {
  return kTileVectors * LaneCount();
}

}  // namespace moe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // BACKENDS_HIGHWAY_KERNELS_TARGET_INL_H_

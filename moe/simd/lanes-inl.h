// Walking a row of any length one vector at a time, in f32 or bf16.

#if defined(MOE_SIMD_LANES_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef MOE_SIMD_LANES_INL_H_
#undef MOE_SIMD_LANES_INL_H_
#else
#define MOE_SIMD_LANES_INL_H_
#endif

#include <cstdint>

#include "hwy/highway.h"
#include "moe/base/tensor.h"

// For a lambda that takes or makes vectors.
#define MOE_VECTOR_LAMBDA HWY_ATTR __attribute__((always_inline))

HWY_BEFORE_NAMESPACE();
namespace moe::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// At most a cache line, so that data layouts need not know the vector width.
inline constexpr int64_t kMostLanes = 16;
using FloatTag = hn::CappedTag<float, kMostLanes>;
using IntTag = hn::RebindToSigned<FloatTag>;
using WordTag = hn::RebindToUnsigned<FloatTag>;
using Floats = hn::Vec<FloatTag>;
using Ints = hn::Vec<IntTag>;
using Words = hn::Vec<WordTag>;

HWY_INLINE HWY_LANES_CONSTEXPR int64_t LaneCount() {
  return static_cast<int64_t>(hn::Lanes(FloatTag()));
}

// Calls body(first, lanes) for each vector of a row of `count` elements.
template <typename Body>
HWY_INLINE void ForEachVector(int64_t count, const Body& body) {
  int64_t first = 0;
  for (; first + LaneCount() <= count; first += LaneCount())
    body(first, LaneCount());
  if (first < count) body(first, count - first);
}

// Lanes past `lanes` are zero.
template <typename D>
HWY_INLINE hn::Vec<D> LoadSome(D d, const hn::TFromD<D>* from, int64_t lanes) {
  return lanes == LaneCount() ? hn::LoadU(d, from) : hn::LoadN(d, from, lanes);
}

HWY_INLINE Floats LoadSomeOr(float padding, const float* from, int64_t lanes) {
  const FloatTag d;
  return lanes == LaneCount()
             ? hn::LoadU(d, from)
             : hn::LoadNOr(hn::Set(d, padding), d, from, lanes);
}

template <typename D>
HWY_INLINE void StoreSome(hn::Vec<D> values, D d, hn::TFromD<D>* to,
                          int64_t lanes) {
  if (lanes == LaneCount()) {
    hn::StoreU(values, d, to);
  } else {
    hn::StoreN(values, d, to, lanes);
  }
}

HWY_INLINE Floats LoadFloats(DType type, const void* row, int64_t first,
                             int64_t lanes) {
  const FloatTag d;
  if (type == DType::kF32)
    return LoadSome(d, static_cast<const float*>(row) + first, lanes);
  const hn::Rebind<BFloat16, FloatTag> narrow;
  return hn::PromoteTo(
      d, LoadSome(narrow, static_cast<const BFloat16*>(row) + first, lanes));
}

HWY_INLINE void StoreFloats(Floats values, DType type, void* row, int64_t first,
                            int64_t lanes) {
  if (type == DType::kF32) {
    StoreSome(values, FloatTag(), static_cast<float*>(row) + first, lanes);
  } else {
    const hn::Rebind<BFloat16, FloatTag> narrow;
    StoreSome(hn::DemoteTo(narrow, values), narrow,
              static_cast<BFloat16*>(row) + first, lanes);
  }
}

}  // namespace moe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // MOE_SIMD_LANES_INL_H_

#include "moe/device/adamw_kernel.h"

#include <cstdint>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "moe/device/adamw_kernel.cc"
#include "hwy/foreach_target.h"
// Per-target headers follow foreach_target.h.
#include "moe/math/vector-inl.h"
#include "moe/simd/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moe::HWY_NAMESPACE {
namespace {

using hn::Abs;
using hn::Div;
using hn::Sqrt;

#define MOE_FORMULA HWY_INLINE
#include "moe/math/adamw.inc"
#undef MOE_FORMULA

// `step` is a copy, which no store can alias, so that it stays in registers.
void ApplyAdamW(AdamWStep step, AdamWArrays arrays, int64_t count,
                DType copy_type, void* copy) {
  const FloatTag d;
  ForEachVector(count, [&](int64_t i, int64_t lanes) MOE_VECTOR_LAMBDA {
    const AdamWArrays at = arrays + i;
    Floats first = LoadSome(d, at.first_moment, lanes);
    Floats second = LoadSome(d, at.second_moment, lanes);
    const Floats weights =
        UpdateWeight(step, LoadSome(d, at.gradient, lanes),
                     LoadSome(d, at.weights, lanes), first, second);
    StoreSome(first, d, at.first_moment, lanes);
    StoreSome(second, d, at.second_moment, lanes);
    StoreSome(weights, d, at.weights, lanes);
    StoreFloats(weights, copy_type, copy, i, lanes);
  });
}

}  // namespace
}  // namespace moe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace moe {

HWY_EXPORT(ApplyAdamW);

void ApplyAdamW(const AdamWStep& step, AdamWArrays arrays, int64_t count,
                DType copy_type, void* copy) {
  HWY_DYNAMIC_DISPATCH(ApplyAdamW)(step, arrays, count, copy_type, copy);
}

}  // namespace moe
#endif  // HWY_ONCE

// The multiply-add instructions of the current SIMD target.

#if defined(MOE_SIMD_INSTRUCTIONS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef MOE_SIMD_INSTRUCTIONS_INL_H_
#undef MOE_SIMD_INSTRUCTIONS_INL_H_
#else
#define MOE_SIMD_INSTRUCTIONS_INL_H_
#endif

#include <cstdint>
#include <type_traits>

#include "moe/formats/arithmetic.h"
#include "moe/simd/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moe::HWY_NAMESPACE {

inline constexpr bool kHasBf16Dot = HWY_ARCH_X86 && HWY_NATIVE_DOT_BF16;
inline constexpr bool kHasVnni = HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3_DL;
// Without a dot product of bytes, 16-bit products are as fast as any, and
// exact.
inline constexpr bool kHasInt8Dot = kHasVnni || HWY_ARCH_ARM_A64;

using ByteTag = hn::Repartition<uint8_t, FloatTag>;
using Int8Tag = hn::Repartition<int8_t, FloatTag>;
using Uint16Tag = hn::Repartition<uint16_t, FloatTag>;
using Int16Tag = hn::Repartition<int16_t, FloatTag>;

template <Arithmetic kArithmetic>
using SumTag = std::conditional_t<IsInteger(kArithmetic), IntTag, FloatTag>;

// Adds the dot product of each pair of words to `sum`. kBF16 needs kHasBf16Dot.
template <Arithmetic kArithmetic, typename Sum>
HWY_INLINE Sum MultiplyAdd(Words weights, Words input, Sum sum) {
  const hn::DFromV<Sum> d;
  if constexpr (kArithmetic == Arithmetic::kF32) {
    return hn::MulAdd(hn::BitCast(d, weights), hn::BitCast(d, input), sum);
  } else if constexpr (kArithmetic == Arithmetic::kBF16) {
    const hn::Repartition<BFloat16, FloatTag> pairs;
    Sum unused = hn::Zero(d);  // The native instruction has one sum.
    return hn::ReorderWidenMulAccumulate(
        d, hn::BitCast(pairs, weights), hn::BitCast(pairs, input), sum, unused);
  } else if constexpr (kArithmetic == Arithmetic::kInt8) {
    return hn::SumOfMulQuadAccumulate(d, hn::BitCast(ByteTag(), weights),
                                      hn::BitCast(Int8Tag(), input), sum);
  } else {
    sum = hn::Add(sum,
                  hn::WidenMulPairwiseAdd(d, hn::BitCast(Int16Tag(), weights),
                                          hn::BitCast(Int16Tag(), input)));
#if HWY_ARCH_X86
    // Stops the compiler from regrouping these sums, which spills every
    // product.
    asm("" : "+v"(sum.raw));
#endif
    return sum;
  }
}

}  // namespace moe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // MOE_SIMD_INSTRUCTIONS_INL_H_

// The multiply-add instructions of the current SIMD target. Those that Highway
// does not offer there are written in assembly, which needs no compiler flag,
// so one target serves CPUs with and without them.

#if defined(MOE_KERNELS_INSTRUCTIONS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef MOE_KERNELS_INSTRUCTIONS_INL_H_
#undef MOE_KERNELS_INSTRUCTIONS_INL_H_
#else
#define MOE_KERNELS_INSTRUCTIONS_INL_H_
#endif

#include <cstdint>
#include <type_traits>

#include "moe/kernels/instruction.h"
#include "moe/simd/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moe::HWY_NAMESPACE {

inline constexpr bool kIsAvx = HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2;
// Whether one instruction looks up 128 bytes.
inline constexpr bool kHasWideLookup =
    HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3_DL;
// x86 multiplies signed bytes by unsigned ones, so its weights have an offset.
inline constexpr bool kSignedWeights = HWY_ARCH_ARM_A64;

// Whether some CPU that runs this target would do best with the instruction.
constexpr bool IsWorthBuilding(Instruction instruction) {
  switch (instruction) {
    case Instruction::kF32:
      return true;
    case Instruction::kBF16Dot:
      return HWY_ARCH_ARM_A64 || HWY_NATIVE_DOT_BF16;
    case Instruction::kWidenedBytes:
      return !kIsAvx && !HWY_TARGET_IS_SVE;
    case Instruction::kBytePairs:
      return kIsAvx && !kHasWideLookup;
    case Instruction::kByteDot:
      return kIsAvx || HWY_ARCH_ARM_A64;
    case Instruction::kByteMatrix:
      return HWY_ARCH_ARM_A64;
  }
  return false;
}

// An x86 target has the bf16 instruction on every CPU or on none.
inline constexpr bool kMayLackBF16Dot =
    !HWY_ARCH_X86 || !IsWorthBuilding(Instruction::kBF16Dot);

template <Instruction kInstruction>
using InstructionTag = std::integral_constant<Instruction, kInstruction>;

// Calls body(InstructionTag) for those of the instructions that are built.
template <Instruction... kInstructions, typename Body>
void ForEachBuilt(const Body& body) {
  const auto visit = [&](auto tag) {
    if constexpr (IsWorthBuilding(tag)) body(tag);
  };
  (visit(InstructionTag<kInstructions>()), ...);
}

template <typename Body>
void ForEachInstruction(const Body& body) {
  using enum Instruction;
  ForEachBuilt<kF32, kBF16Dot, kWidenedBytes, kBytePairs, kByteDot,
               kByteMatrix>(body);
}

using ByteTag = hn::Repartition<uint8_t, FloatTag>;
using Int8Tag = hn::Repartition<int8_t, FloatTag>;
using Uint16Tag = hn::Repartition<uint16_t, FloatTag>;
using Int16Tag = hn::Repartition<int16_t, FloatTag>;

template <Instruction kInstruction>
using SumTag = std::conditional_t<IsInteger(kInstruction), IntTag, FloatTag>;

#undef MOE_ADD_PRODUCT
#if HWY_ARCH_ARM_A64
// GNU as 2.40 refuses these instructions by name below Armv8.2, so they are
// given by their codes, with a symbol for the number of each register.
asm(".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,"
    "16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31\n"
    ".set .Lmoe_v\\n, \\n\n"
    ".set .Lmoe_z\\n, \\n\n"
    ".endr");
#undef MOE_ADD_ENCODED
#define MOE_ADD_ENCODED(code, sum, a, b)                                \
  asm(".inst " #code " | .Lmoe_%0 | (.Lmoe_%1 << 5) | (.Lmoe_%2 << 16)" \
      : "+w"(sum)                                                       \
      : "w"(a), "w"(b))
#endif
#if HWY_TARGET_IS_SVE
#define MOE_ADD_PRODUCT(neon, sve, sum, a, b) MOE_ADD_ENCODED(sve, sum, a, b)
#elif HWY_ARCH_ARM_A64
#define MOE_ADD_PRODUCT(neon, sve, sum, a, b) \
  MOE_ADD_ENCODED(neon, (sum).raw, (a).raw, (b).raw)
#elif HWY_TARGET == HWY_AVX2
#define MOE_ADD_PRODUCT(name, sum, a, b) \
  asm("%{vex%} " name " %2, %1, %0"      \
      : "+x"((sum).raw)                  \
      : "x"((a).raw), "x"((b).raw))
#else
#define MOE_ADD_PRODUCT(name, sum, a, b) \
  asm(name " %2, %1, %0" : "+v"((sum).raw) : "v"((a).raw), "v"((b).raw))
#endif

// Stops the compiler from regrouping integer sums, which spills every product.
template <typename V>
HWY_INLINE V InOrder(V sum) {
#if HWY_ARCH_X86
  asm("" : "+v"(sum.raw));
#endif
  return sum;
}

// Adds the dot product of each pair of words to `sum`. With kBytePairs, `sum`
// holds two 16-bit sums, which wrap around.
template <Instruction kInstruction, typename Sum>
HWY_INLINE Sum MultiplyAdd(Words weights, Words input, Sum sum) {
  using enum Instruction;
  const hn::DFromV<Sum> d;
  using WeightTag = std::conditional_t<kSignedWeights, Int8Tag, ByteTag>;
  if constexpr (kInstruction == kF32) {
    return hn::MulAdd(hn::BitCast(d, weights), hn::BitCast(d, input), sum);
  } else if constexpr (kInstruction == kBytePairs) {
    const Int16Tag halves;
    return InOrder(hn::BitCast(
        d, hn::Add(hn::BitCast(halves, sum),
                   hn::SatWidenMulPairwiseAdd(halves,
                                              hn::BitCast(ByteTag(), weights),
                                              hn::BitCast(Int8Tag(), input)))));
#if HWY_ARCH_ARM_A64
  } else if constexpr (kInstruction == kBF16Dot) {
    MOE_ADD_PRODUCT(0x6E40FC00, 0x64608000, sum, weights, input);  // bfdot
    return sum;
  } else if constexpr (kInstruction == kByteMatrix) {
    MOE_ADD_PRODUCT(0x4E80A400, 0x45009800, sum, input, weights);  // smmla
    return sum;
  } else if constexpr (kInstruction == kByteDot) {
    MOE_ADD_PRODUCT(0x4E809400, 0x44800000, sum, weights, input);  // sdot
    return sum;
#else
  } else if constexpr (kInstruction == kBF16Dot) {
    const hn::Repartition<BFloat16, FloatTag> pairs;
    Sum unused = hn::Zero(d);  // The native instruction has one sum.
    return hn::ReorderWidenMulAccumulate(
        d, hn::BitCast(pairs, weights), hn::BitCast(pairs, input), sum, unused);
  } else if constexpr (kInstruction == kByteDot && !kHasWideLookup) {
    MOE_ADD_PRODUCT("vpdpbusd", sum, weights, input);
    return sum;
#endif
  } else {
    return hn::SumOfMulQuadAccumulate(d, hn::BitCast(WeightTag(), weights),
                                      hn::BitCast(Int8Tag(), input), sum);
  }
}

// total + part * factor. With kBytePairs, `part` and `factor` are two 16-bit
// values each. Otherwise they are one, which would fit in 16 bits; see
// kFactorMask.
template <Instruction kInstruction>
HWY_INLINE Ints AddScaledPart(Ints part, Ints factor, Ints total) {
  if constexpr (kInstruction == Instruction::kBytePairs) {
    return hn::Add(
        total, hn::WidenMulPairwiseAdd(IntTag(), hn::BitCast(Int16Tag(), part),
                                       hn::BitCast(Int16Tag(), factor)));
#if HWY_ARCH_X86
  } else if constexpr (kInstruction == Instruction::kByteDot) {
    MOE_ADD_PRODUCT("vpdpwssd", total, part, factor);
    return total;
#endif
  } else {
    return hn::MulAdd(part, factor, total);
  }
}

// The bits of a single factor that AddScaledPart must be given.
template <Instruction kInstruction>
inline constexpr int32_t kFactorMask =
    HWY_ARCH_X86 && kInstruction == Instruction::kByteDot ? 0xFFFF : -1;

// The 32-bit value of a sum from MultiplyAdd.
template <Instruction kInstruction>
HWY_INLINE Ints WholeSum(Ints sum) {
  if constexpr (kInstruction != Instruction::kBytePairs) return sum;
  return hn::WidenMulPairwiseAdd(IntTag(), hn::BitCast(Int16Tag(), sum),
                                 hn::Set(Int16Tag(), 1));
}

}  // namespace moe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // MOE_KERNELS_INSTRUCTIONS_INL_H_

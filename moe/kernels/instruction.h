// The multiply-add that a kernel is built on, and the CPU features for it.

#ifndef MOE_KERNELS_INSTRUCTION_H_
#define MOE_KERNELS_INSTRUCTION_H_

#include <cstdint>

namespace moe {

// Each takes a 32-bit word from either operand. The later, the faster.
enum class Instruction : uint8_t {
  kF32,           // One value.
  kBF16Dot,       // Two.
  kWidenedBytes,  // Four bytes, on a CPU that multiplies no bytes.
  kBytePairs,     // Four bytes, into two 16-bit sums: vpmaddubsw.
  kByteDot,       // Four bytes, into one sum: vpdpbusd, sdot.
  kByteMatrix,    // Two rows by two columns of eight bytes: smmla.
};

constexpr bool IsInteger(Instruction instruction) {
  return instruction >= Instruction::kWidenedBytes;
}

constexpr int64_t ValuesPerWord(Instruction instruction) {
  if (IsInteger(instruction)) return 4;
  return instruction == Instruction::kF32 ? 1 : 2;
}

// What a CPU may have beyond the vectors that Highway chooses for it.
using CpuFeatures = uint32_t;
inline constexpr CpuFeatures kHasByteDot = 1;
inline constexpr CpuFeatures kHasByteMatrix = 2;
inline constexpr CpuFeatures kHasBF16Dot = 4;

constexpr CpuFeatures FeaturesFor(Instruction instruction) {
  if (instruction == Instruction::kByteMatrix)
    return kHasByteMatrix | kHasByteDot;
  if (instruction == Instruction::kByteDot) return kHasByteDot;
  return instruction == Instruction::kBF16Dot ? kHasBF16Dot : 0;
}

}  // namespace moe

#endif  // MOE_KERNELS_INSTRUCTION_H_

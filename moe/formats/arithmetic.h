// The multiply instruction that a weight format runs on.

#ifndef MOE_FORMATS_ARITHMETIC_H_
#define MOE_FORMATS_ARITHMETIC_H_

#include <cstdint>

#include "moe/formats/format.h"

namespace moe {

// What a 32-bit word of either operand holds.
enum class Arithmetic : uint8_t {
  kF32,    // One value.
  kBF16,   // Two.
  kInt8,   // Four; the weights have kInt8Offset added.
  kInt16,  // Two: of each four values 0 and 2, then 1 and 3.
};

constexpr bool IsInteger(Arithmetic arithmetic) {
  return arithmetic >= Arithmetic::kInt8;
}

constexpr int64_t ValuesPerWord(Arithmetic arithmetic) {
  if (arithmetic == Arithmetic::kF32) return 1;
  return arithmetic == Arithmetic::kInt8 ? 4 : 2;
}

constexpr Arithmetic ArithmeticFor(const Format& format, bool has_bf16_dot,
                                   bool has_int8_dot) {
  switch (format.type) {
    case Format::Type::kF32:
    case Format::Type::kF16:
      break;
    case Format::Type::kBF16:
    case Format::Type::kFp8:
    case Format::Type::kInt4Grouped:
      return has_bf16_dot ? Arithmetic::kBF16 : Arithmetic::kF32;
    case Format::Type::kInt8:
    case Format::Type::kInt4:
    case Format::Type::kMxfp4:
      return has_int8_dot ? Arithmetic::kInt8 : Arithmetic::kInt16;
  }
  return Arithmetic::kF32;
}

}  // namespace moe

#endif  // MOE_FORMATS_ARITHMETIC_H_

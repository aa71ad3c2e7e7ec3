// The small floating-point types of the OCP formats: E4M3 (in a byte) and E2M1
// (in a nibble). Neither has an infinity.

#ifndef MOE_FORMATS_MINIFLOAT_H_
#define MOE_FORMATS_MINIFLOAT_H_

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

namespace moe {

template <int kExponentBits, int kMantissaBits, uint32_t kLargestCode>
struct Minifloat {
  static constexpr int kBias = (1 << (kExponentBits - 1)) - 1;
  static constexpr uint32_t kSign = 1U << (kExponentBits + kMantissaBits);
  static constexpr uint32_t kSubnormals = 1U << kMantissaBits;
  static constexpr int kDroppedBits = 23 - kMantissaBits;
  static constexpr uint32_t kRebias = (127U - kBias) << 23;
  static constexpr float kSubnormalStep =
      1.0F / (1 << (kBias - 1 + kMantissaBits));

  // A code above the largest is NaN.
  static constexpr float ToFloat(uint32_t code) {
    const uint32_t magnitude = code & (kSign - 1);
    if (magnitude > kLargestCode) return NAN;
    const float value =
        magnitude < kSubnormals
            ? static_cast<float>(magnitude) * kSubnormalStep
            : std::bit_cast<float>((magnitude << kDroppedBits) + kRebias);
    return (code & kSign) != 0 ? -value : value;
  }

  // Rounds to the nearest even, and saturates.
  static uint32_t FromFloat(float value) {
    constexpr float kRounder = kSubnormalStep * 0x1p23F;
    const float magnitude = std::min(ToFloat(kLargestCode), std::abs(value));
    const auto bits = std::bit_cast<uint32_t>(magnitude);
    const uint32_t half =
        (1U << (kDroppedBits - 1)) - 1 + (bits >> kDroppedBits & 1);
    const uint32_t code = magnitude < kSubnormals * kSubnormalStep
                              ? std::bit_cast<uint32_t>(magnitude + kRounder) -
                                    std::bit_cast<uint32_t>(kRounder)
                              : (bits + half - kRebias) >> kDroppedBits;
    return code | (std::signbit(value) ? kSign : 0);
  }
};

using E4M3 = Minifloat<4, 3, 0x7E>;
using E2M1 = Minifloat<2, 1, 7>;

// The power of two that scales a block in the OCP formats. 255 is NaN.
constexpr float E8M0ToFloat(uint32_t exponent) {
  if (exponent == 255) return NAN;
  return exponent == 0 ? 0x1p-127F : std::bit_cast<float>(exponent << 23);
}

}  // namespace moe

#endif  // MOE_FORMATS_MINIFLOAT_H_

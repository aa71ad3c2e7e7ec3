// Counter-based random numbers: a value depends only on the key and its index,
// so threads, order and recomputation cannot change it.

#ifndef MOE_BASE_RANDOM_H_
#define MOE_BASE_RANDOM_H_

#include <cmath>
#include <cstdint>
#include <numbers>
#include <string_view>

namespace moe {

class RandomKey {
 public:
  constexpr explicit RandomKey(uint64_t seed = 0) : state_(Mix(seed)) {}

  // An independent key for each index or name.
  constexpr RandomKey Split(uint64_t index) const {
    return RandomKey(Bits(index));
  }
  constexpr RandomKey Split(std::string_view name) const {
    RandomKey key = *this;
    for (const char c : name) key = key.Split(static_cast<uint8_t>(c));
    return key;
  }

  constexpr uint64_t Bits(uint64_t index) const {
    return Mix(state_ + (index + 1) * 0x9E3779B97F4A7C15);
  }

  // Strictly between 0 and 1.
  constexpr float Uniform(uint64_t index) const { return ToUnit(Bits(index)); }

  // Standard normal, by Box and Muller's method.
  float Normal(uint64_t index) const {
    const uint64_t bits = Bits(index);
    return std::sqrt(-2 * std::log(ToUnit(bits))) *
           std::cos(2 * std::numbers::pi_v<float> * ToUnit(bits << 32));
  }

 private:
  // SplitMix64's output function.
  static constexpr uint64_t Mix(uint64_t z) {
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9;
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB;
    return z ^ (z >> 31);
  }

  static constexpr float ToUnit(uint64_t bits) {
    return (static_cast<float>(bits >> 41) + 0.5F) * 0x1p-23F;
  }

  uint64_t state_;
};

}  // namespace moe

#endif  // MOE_BASE_RANDOM_H_

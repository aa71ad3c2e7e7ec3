// The layout and the arithmetic that all the kernels agree on.
//
// Weights lie in panels of 64 outputs, with the reduction axis outermost: word
// i of the 64 rows, then word i + 1 of each. A kernel's step loads one such
// line of words and multiplies it by one broadcast word of each input row, so
// there are no horizontal sums.

#ifndef MOE_KERNELS_PANEL_H_
#define MOE_KERNELS_PANEL_H_

#include <cstdint>

#include "moe/kernels/instruction.h"

namespace moe {

inline constexpr int64_t kPanel = 64;
// In a gated matrix a panel is this many gates, then their ups.
inline constexpr int64_t kHalfPanel = kPanel / 2;

// 6 rows of 4 vectors are 24 sums, which with the operands fill 32 registers.
// With 16 registers a tile is 2 vectors wide.
inline constexpr int64_t kTileRows = 6;

// With integer arithmetic, the notes on each block of an input row start with
// one of these.
struct InputBlock {
  // Steps with large values may have a second digit, worth 2^kHighShift.
  static constexpr int kHighSteps = 4;
  static constexpr int kHighShift = 7;

  float scale;
  int32_t correction;  // Cancels the weights' offset.
  uint32_t high_digits[kHighSteps];
  uint8_t high_steps[kHighSteps];
};

// Fetches the weights that come next, a little at each tick, so that
// memory time hides behind compute time. They lie in runs, `pitch` apart.
class Prefetcher {
 public:
  Prefetcher() = default;
  Prefetcher(const void* start, int64_t run_bytes, int64_t pitch)
      : address_(static_cast<const char*>(start)),
        run_end_(address_ + run_bytes),
        gap_(pitch - run_bytes),
        pitch_(pitch) {}

  // Spreads the next `bytes` over the next `ticks`.
  void Pace(int64_t bytes, int64_t ticks) {
    if (address_ == nullptr) return;
    const auto per_tick =
        static_cast<uint32_t>(bytes + ticks - 1) / static_cast<uint32_t>(ticks);

    lines_ = (per_tick + kLine - 1) / kLine;
    stride_ = lines_ == 0 ? 0 : (per_tick + lines_ - 1) / lines_;
  }

  // The same for Tick<kLines>, whose loop costs nothing.
  template <uint32_t kLines>
  void Pace(int64_t bytes, int64_t ticks) {
    const auto fetches = static_cast<uint32_t>(ticks) * kLines;
    stride_ = address_ == nullptr
                  ? 0
                  : (static_cast<uint32_t>(bytes) + fetches - 1) / fetches;
  }

  template <uint32_t kLines = 0>
  void Tick() {
    // Not the weaker hint for L2 alone, which measured up to a fifth slower.
    for (uint32_t i = 0; i < (kLines == 0 ? lines_ : kLines);
         ++i, address_ += stride_) {
      __builtin_prefetch(address_);
    }
    if (address_ >= run_end_) [[unlikely]] {
      address_ = run_end_ + gap_;
      run_end_ += pitch_;
    }
  }

 private:
  static constexpr uint32_t kLine = 64;

  const char* address_ = nullptr;
  const char* run_end_ = nullptr;
  int64_t gap_ = 0;
  int64_t pitch_ = 0;
  uint32_t lines_ = 0;
  uint32_t stride_ = 0;
};

inline void PrefetchBytes(const void* start, int64_t bytes) {
  for (int64_t i = 0; i < bytes; i += 64)
    __builtin_prefetch(static_cast<const char*>(start) + i);
}

}  // namespace moe

#endif  // MOE_KERNELS_PANEL_H_

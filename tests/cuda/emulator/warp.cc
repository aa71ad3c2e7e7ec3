// The operations of a whole warp.

#include <algorithm>
#include <bit>
#include <cstdint>

#include "cuda_runtime.h"
#include "cute/arch/mma_sm80.hpp"
#include "tests/cuda/emulator/block.h"

namespace {

using moe::emulator::kLanes;
using moe::emulator::Message;

// Calls fold(result, lane, value) with each lane's value.
template <typename T, typename Fold>
unsigned OverLanes(unsigned mask, T value, unsigned result, const Fold& fold) {
  moe::emulator::Require(mask == ~0U, "only whole warps are emulated");
  const Message* all = moe::emulator::ExchangeValue(value);
  for (int lane = 0; lane < kLanes; ++lane)
    result = fold(result, lane, all[lane].As<T>());
  return result;
}

// One lane's pairs of bf16.
struct Fragments {
  uint32_t a[4];
  uint32_t b[2];
};

float DotOfPairs(uint32_t a, uint32_t b) {
  const auto low = [](uint32_t pair) {
    return std::bit_cast<float>(pair << 16);
  };
  const auto high = [](uint32_t pair) {
    return std::bit_cast<float>(pair & 0xFFFF0000);
  };
  return low(a) * low(b) + high(a) * high(b);
}

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming)

unsigned __ballot_sync(unsigned mask, bool vote) {
  return OverLanes(mask, vote, 0, [](unsigned votes, int lane, bool other) {
    return votes | (other ? 1U << lane : 0);
  });
}

unsigned __match_any_sync(unsigned mask, int value) {
  return OverLanes(mask, value, 0, [&](unsigned peers, int lane, int other) {
    return peers | (other == value ? 1U << lane : 0);
  });
}

unsigned __reduce_max_sync(unsigned mask, unsigned value) {
  return OverLanes(mask, value, value, [](unsigned best, int, unsigned other) {
    return std::max(best, other);
  });
}

unsigned __reduce_min_sync(unsigned mask, unsigned value) {
  return OverLanes(mask, value, value, [](unsigned best, int, unsigned other) {
    return std::min(best, other);
  });
}

// The layouts of mma.m16n8k16, for lane 4 g + p. a0 and a1 are rows g and g + 8
// at k = 2 p and 2 p + 1, and a2 and a3 the same 8 further along k. b0 and b1
// are column g at those same k. d0 and d1 are row g at columns 2 p and 2 p + 1,
// and d2 and d3 those of row g + 8.
void cute::SM80_16x8x16_F32BF16BF16F32_TN::fma(float& d0, float& d1, float& d2,
                                               float& d3, uint32_t a0,
                                               uint32_t a1, uint32_t a2,
                                               uint32_t a3, uint32_t b0,
                                               uint32_t b1, float c0, float c1,
                                               float c2, float c3) {
  const int lane = moe::emulator::place.lane;
  const Message* all =
      moe::emulator::ExchangeValue(Fragments{{a0, a1, a2, a3}, {b0, b1}});
  const auto element = [&](int lower, int odd) {
    float sum = 0;
    for (int p = 0; p < 4; ++p) {
      const auto row = all[lane / 4 * 4 + p].As<Fragments>();
      const auto column = all[(lane % 4 * 2 + odd) * 4 + p].As<Fragments>();
      sum += DotOfPairs(row.a[lower], column.b[0]) +
             DotOfPairs(row.a[lower + 2], column.b[1]);
    }
    return sum;
  };
  d0 = c0 + element(0, 0);
  d1 = c1 + element(0, 1);
  d2 = c2 + element(1, 0);
  d3 = c3 + element(1, 1);
}

// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

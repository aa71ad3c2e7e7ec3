// Published checkpoints store a word's codes in the order of the weights. The
// vector decoders want other orders, which a few swaps of bits produce.

#ifndef MOE_FORMATS_CODE_ORDER_H_
#define MOE_FORMATS_CODE_ORDER_H_

#include <cstdint>

namespace moe {

// Exchanges the bits of `mask` with those `distance` higher.
struct BitSwap {
  constexpr uint32_t operator()(uint32_t word) const {
    const uint32_t differing = (word ^ word >> distance) & mask;
    return word ^ differing ^ differing << distance;
  }

  uint32_t mask = 0;
  int distance = 0;
};

struct CodeOrder {
  constexpr uint32_t ToPublished(uint32_t word) const {
    return swaps[0](swaps[1](swaps[2](word)));
  }

  // Reorders `runs` runs of `count` words, which lie side by side at `from`, to
  // runs `stride` words apart. One run may be reordered in place.
  void FromPublished(const void* from, int64_t runs, int64_t count,
                     uint32_t* to, int64_t stride) const;

  BitSwap swaps[3];
};

inline constexpr BitSwap kMiddleBytes = {0x0000FF00, 8};
inline constexpr BitSwap kMiddleNibbles = {0x00F000F0, 4};

inline constexpr CodeOrder kFp8Order = {{kMiddleBytes}};
inline constexpr CodeOrder kMxfp4Order = {{kMiddleBytes, kMiddleNibbles}};
inline constexpr CodeOrder kInt4GroupedOrder = {
    {kMiddleBytes, kMiddleNibbles, kMiddleBytes}};

}  // namespace moe

#endif  // MOE_FORMATS_CODE_ORDER_H_

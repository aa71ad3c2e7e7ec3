// What the words of one block of a quantised row mean, written once for the CPU
// and the GPU. Weight i of a block is Scale(block, i) * Code(block, i), which
// in a rotated format must still be rotated back.

#ifndef MOE_FORMATS_BLOCK_LAYOUT_H_
#define MOE_FORMATS_BLOCK_LAYOUT_H_

#include <bit>
#include <cstdint>
#include <span>

#include "moe/formats/code_order.h"
#include "moe/formats/codebooks.h"
#include "moe/formats/format.h"
#include "moe/formats/minifloat.h"
#include "moe/math/host_device.h"

namespace moe {

struct OneScale {
  MOE_HOST_DEVICE static float Scale(Block block, int /*i*/) {
    return std::bit_cast<float>(*block.header);
  }
};

struct Int8Layout : OneScale {
  MOE_HOST_DEVICE static float Code(Block block, int i) {
    const auto byte = static_cast<int>(block.codes[i / 4] >> 8 * (i % 4) & 255);
    return static_cast<float>(byte - kInt8Offset);
  }
};

struct Int4Layout : OneScale {
  static constexpr int kEntries = Codebook::kTables * Codebook::kCodes;

  // The weight's place among the values of all the tables.
  MOE_HOST_DEVICE static int Entry(Block block, int i) {
    const int run = i / static_cast<int>(kInt4Run);
    const int byte_shift = 8 * (i % 4);
    const uint32_t table = block.side[run / 2] >> (byte_shift + 4 * (run % 2));
    const uint32_t code = block.codes[i / 8] >> (byte_shift + (i & 4));
    return static_cast<int>((table & 15) * Codebook::kCodes + (code & 15));
  }
  static constexpr float Value(int entry) {
    return static_cast<float>(kInt4Codebook.Value(entry / Codebook::kCodes,
                                                  entry % Codebook::kCodes));
  }
  static float Code(Block block, int i) { return Value(Entry(block, i)); }
};

struct Fp8Layout : OneScale {
  MOE_HOST_DEVICE static float Code(Block block, int i) {
    constexpr CodeOrder kOrder = kFp8Order;
    return E4M3::ToFloat(kOrder.ToPublished(block.codes[i / 4]) >> 8 * (i % 4));
  }
};

struct Int4GroupedLayout : OneScale {
  MOE_HOST_DEVICE static float Code(Block block, int i) {
    constexpr CodeOrder kOrder = kInt4GroupedOrder;
    const uint32_t word = kOrder.ToPublished(block.codes[i / 8]);
    return static_cast<float>(word >> 4 * (i % 8) & 15) - 8;
  }
};

struct Mxfp4Layout {
  MOE_HOST_DEVICE static float Scale(Block block, int i) {
    const int group = i / static_cast<int>(kMxfp4Group);
    return E8M0ToFloat(block.side[group / 4] >> 8 * (group % 4) & 255);
  }
  MOE_HOST_DEVICE static uint32_t Nibble(Block block, int i) {
    constexpr CodeOrder kOrder = kMxfp4Order;
    return kOrder.ToPublished(block.codes[i / 8]) >> 4 * (i % 8) & 15;
  }
  MOE_HOST_DEVICE static float Code(Block block, int i) {
    return E2M1::ToFloat(Nibble(block, i));
  }
};

// Stores the weights from `first`, a multiple of `kCount`, which divides the
// format's granule.
template <typename Layout, int kCount>
MOE_HOST_DEVICE void DecodeRun(const Layout& layout, Block block, int first,
                               float* values) {
  const float scale = layout.Scale(block, first);
  for (int i = 0; i < kCount; ++i) {
    values[i] = scale * layout.Code(block, first + i);
  }
}

// A whole block, `kRun` weights at a time.
template <typename Layout, int kRun>
void DecodeBlock(Block block, std::span<float> values) {
  for (int first = 0; first < std::ssize(values); first += kRun)
    DecodeRun<Layout, kRun>({}, block, first, &values[first]);
}

}  // namespace moe

#endif  // MOE_FORMATS_BLOCK_LAYOUT_H_

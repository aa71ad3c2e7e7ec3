// nvfp4, for the CPU and the GPU. A weight is an E2M1 code, times an E4M3 scale
// for each 16 codes, times the block's f32 scale.

#ifndef MOE_FORMATS_NVFP4_LAYOUT_H_
#define MOE_FORMATS_NVFP4_LAYOUT_H_

#include <bit>
#include <cstdint>

#include "moe/formats/code_order.h"
#include "moe/formats/format.h"
#include "moe/formats/minifloat.h"
#include "moe/math/host_device.h"

namespace moe {

struct Nvfp4Layout {
  static constexpr int kGroup = 16;
  static constexpr int kRun = 8;  // The codes of a word.
  // Checkpoints have one f32 scale for a matrix, which each block repeats. A
  // longer block would not fit in a kernel's scratch memory once decoded.
  static constexpr BlockGeometry kGeometry = {
      .block_weights = 256,
      .granule = kGroup,
      .code_bits = 4,
      .header_words = 1,
      .weights_per_side_word = int64_t{4} * kGroup};

  // Stores kRun weights from `first`, a multiple of that.
  MOE_HOST_DEVICE static void DecodeRun(Block block, unsigned first,
                                        float* values) {
    constexpr CodeOrder kOrder = kInt4GroupedOrder;
    // Twice each magnitude of E2M1, so that no branch is needed.
    constexpr uint32_t kTwice = 0xC8643210;
    const unsigned group = first / kGroup;
    const float half_scale =
        E4M3::ToFloat(block.side[group / 4] >> 8 * (group % 4)) / 2;
    const auto block_scale = std::bit_cast<float>(*block.header);
    uint32_t codes = kOrder.ToPublished(block.codes[first / kRun]);
    for (int i = 0; i < kRun; ++i, codes >>= 4) {
      const auto twice = static_cast<float>(kTwice >> 4 * (codes & 7) & 15);
      const uint32_t sign = (codes & 8) << 28;
      values[i] = std::bit_cast<float>(std::bit_cast<uint32_t>(twice) | sign) *
                  half_scale * block_scale;
    }
  }
};

// Builds a row of `cols` weights, a multiple of kGroup, from what checkpoints
// store: the codes, the first in a low nibble, and a byte for each group.
void ImportNvfp4(int64_t cols, const void* codes, const uint8_t* group_scales,
                 float scale, uint32_t* words);

}  // namespace moe

#endif  // MOE_FORMATS_NVFP4_LAYOUT_H_

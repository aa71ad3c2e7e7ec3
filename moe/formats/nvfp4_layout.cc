#include "moe/formats/nvfp4_layout.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>

namespace moe {

void ImportNvfp4(int64_t cols, const void* codes, const uint8_t* group_scales,
                 float scale, uint32_t* words) {
  constexpr BlockGeometry kGeometry = Nvfp4Layout::kGeometry;
  for (int64_t first = 0; first < cols; first += kGeometry.block_weights) {
    const int64_t weights = std::min(kGeometry.block_weights, cols - first);
    const BlockParts<uint32_t> block = PartsOf(kGeometry, weights, words);
    *block.header = std::bit_cast<uint32_t>(scale);
    std::fill(block.side, block.codes, 0);
    std::memcpy(block.side, group_scales + first / Nvfp4Layout::kGroup,
                weights / Nvfp4Layout::kGroup);
    kInt4GroupedOrder.FromPublished(
        static_cast<const uint8_t*>(codes) + first / 2, 1,
        kGeometry.CodeWords(weights), block.codes, 0);
    words += kGeometry.Words(weights);
  }
}

}  // namespace moe

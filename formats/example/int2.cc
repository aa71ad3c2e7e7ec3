// A weight format in one file: two bits for each weight, with a step and a zero
// point for each 64.

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <span>

#include "moe/formats/format.h"

namespace {

constexpr auto kDecode = [](moe::Block block, std::span<float> values) {
  const auto least = std::bit_cast<float>(block.header[0]);
  const auto step = std::bit_cast<float>(block.header[1]);
  for (size_t i = 0; i < values.size(); ++i) {
    const uint32_t code = block.codes[i / 16] >> 2 * (i % 16) & 3;
    values[i] = least + step * static_cast<float>(code);
  }
};

constexpr auto kEncode = [](std::span<float> values,
                            moe::BlockParts<uint32_t> block) {
  const auto [least, most] = std::ranges::minmax(values);
  const float step = (most - least) / 3;
  block.header[0] = std::bit_cast<uint32_t>(least);
  block.header[1] = std::bit_cast<uint32_t>(step);
  for (size_t i = 0; step > 0 && i < values.size(); ++i) {
    const uint32_t code = std::lround((values[i] - least) / step) & 3;
    block.codes[i / 16] |= code << 2 * (i % 16);
  }
};

MOE_REGISTER_FORMAT({
    .name = "int2",
    .geometry = {.block_weights = 64, .code_bits = 2, .header_words = 2},
    .decode = kDecode,
    .encode = kEncode,
});

}  // namespace

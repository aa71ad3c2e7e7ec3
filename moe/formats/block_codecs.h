// Encoding and decoding one block of a quantised row. The number of values is
// a multiple of the format's granule. Encoding may overwrite them.

#ifndef MOE_FORMATS_BLOCK_CODECS_H_
#define MOE_FORMATS_BLOCK_CODECS_H_

#include <bit>
#include <cstdint>
#include <span>

#include "moe/formats/block_layout.h"

namespace moe {

static_assert(std::endian::native == std::endian::little);

inline constexpr int64_t kLongestBlock = 512;

// Stores Scale * Code for each of a block's weights, `kRun` at a time.
template <typename Layout, int kRun>
void DecodeBlock(Block block, std::span<float> values) {
  for (int first = 0; first < std::ssize(values); first += kRun) {
    DecodeRun<Layout, kRun>({}, block, first, &values[first]);
  }
}

struct BlockCodec {
  void (*encode)(std::span<float> values, BlockParts<uint32_t> block);
  void (*decode)(BlockParts<const uint32_t> block, std::span<float> values);
  // For published formats: builds `count` blocks of `weights` each, `stride`
  // words apart, from `codes` and `scales` as Format::Import takes them.
  void (*adopt)(int64_t count, int64_t weights, const void* codes,
                const float* scales, BlockParts<uint32_t> first,
                int64_t stride);
};

// rotated_codecs.cc
extern const BlockCodec kInt8Codec;
extern const BlockCodec kInt4Codec;

// published_codecs.cc
extern const BlockCodec kMxfp4Codec;
extern const BlockCodec kFp8Codec;
extern const BlockCodec kInt4GroupedCodec;

}  // namespace moe

#endif  // MOE_FORMATS_BLOCK_CODECS_H_

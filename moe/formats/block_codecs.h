// Encoding and decoding one block of a quantised row. The number of values is
// a multiple of the format's granule. Encoding may overwrite them.

#ifndef MOE_FORMATS_BLOCK_CODECS_H_
#define MOE_FORMATS_BLOCK_CODECS_H_

#include <bit>
#include <cstdint>
#include <span>

namespace moe {

static_assert(std::endian::native == std::endian::little);

inline constexpr int64_t kLongestBlock = 512;

// A block's words, by part.
template <typename Word>
struct BlockParts {
  Word* scale;
  Word* side;
  Word* codes;
};

struct BlockCodec {
  void (*encode)(std::span<float> values, BlockParts<uint32_t> block);
  void (*decode)(BlockParts<const uint32_t> block, std::span<float> values);
  // For published formats: finishes a block whose codes are in the published
  // order. `scales` is as for Format::Import.
  void (*adopt)(int64_t weights, const float* scales,
                BlockParts<uint32_t> block);
  // If not null, copies and adopts `count` whole blocks in one call, which pays
  // where a block is a few words.
  void (*import_blocks)(int64_t count, int64_t code_words, const uint8_t* codes,
                        const float* scales, uint32_t* words);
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

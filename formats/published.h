// For the formats that checkpoints are published in, whose codes are kept, and
// only reordered within a word to suit the vector decoders.

#ifndef FORMATS_PUBLISHED_H_
#define FORMATS_PUBLISHED_H_

#include <bit>
#include <cstdint>

#include "moe/formats/code_order.h"
#include "moe/formats/format.h"

namespace moe {

// Fills words in the published order from code_of(weight's index).
template <int kBits, typename CodeOf>
void PackCodes(int64_t weights, uint32_t* words, const CodeOf& code_of) {
  constexpr int kPerWord = 32 / kBits;
  uint8_t codes[kLongestBlock];
  for (int64_t i = 0; i < weights; ++i)
    codes[i] = static_cast<uint8_t>(code_of(i));
  for (int64_t i = 0; i < weights / kPerWord; ++i) {
    words[i] = 0;
    for (int j = 0; j < kPerWord; ++j)
      words[i] |= uint32_t{codes[i * kPerWord + j]} << (kBits * j);
  }
}

// FormatDefinition::import, for a format whose header is one scale.
template <const CodeOrder& kOrder, int kWeightsPerWord>
void ImportScaled(int64_t count, int64_t weights, const void* codes,
                  const float* scales, BlockParts<uint32_t> first,
                  int64_t stride) {
  kOrder.FromPublished(codes, count, weights / kWeightsPerWord, first.codes,
                       stride);
  for (int64_t i = 0; i < count; ++i)
    first.header[i * stride] = std::bit_cast<uint32_t>(scales[i]);
}

}  // namespace moe

#endif  // FORMATS_PUBLISHED_H_

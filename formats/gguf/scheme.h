// Where the numbers lie in one of ggml's blocks. The plain decode, the rounding
// and the vector decoders all follow this one description. A weight is
//
//   factor * scale * code - min_factor * min
//
// with a factor for the block, and a scale and a min for each group of weights.

#ifndef FORMATS_GGUF_SCHEME_H_
#define FORMATS_GGUF_SCHEME_H_

#include <cstddef>
#include <cstdint>
#include <span>

#include "moe/formats/format.h"
#include "moe/formats/ggml_type.h"

namespace moe::gguf {

// Some bits of one byte.
struct Field {
  int byte = 0;
  int shift = 0;
  int bits = 0;
};

// The unsigned integer that `high` and `low` make together, less `zero`.
struct Number {
  constexpr int bits() const { return low.bits + high.bits; }

  Field low;
  Field high;
  int zero = 0;
  bool top_bit_flipped = false;
};

constexpr Number SignedByteAt(int byte) {
  return {.low = {byte, 0, 8}, .zero = 128, .top_bit_flipped = true};
}

// Field `index` of a sequence that starts at byte `first`. It takes the lowest
// bits of `width` bytes, then their next bits, and so on to further bytes.
constexpr Field Striped(int first, int width, int bits, int index) {
  const int stripes = 8 / bits;
  return {first + index / (stripes * width) * width + index % width,
          index / width % stripes * bits, bits};
}

struct Scheme {
  // As for a FormatDefinition.
  void Decode(Block block, std::span<float> values) const;
  void Encode(std::span<const float> values, BlockParts<uint32_t> block) const;

  GgmlType type;
  int group = 32;  // 16 or 32 weights.
  int factor_byte = 0;
  // Whether the factor is a byte e for 2^(e - 128), rather than an f16.
  bool factor_is_exponent = false;
  int min_factor_byte = 0;  // An f16.

  // Those of four weights in a row must lie alike in four bytes in a row.
  Number (*code)(int weight);
  const int8_t* table = nullptr;  // What sixteen codes stand for, if not that.
  Number (*scale)(int group) = nullptr;  // Null means 1.
  Number (*min)(int group) = nullptr;    // Null means 0.
};

}  // namespace moe::gguf

#endif  // FORMATS_GGUF_SCHEME_H_

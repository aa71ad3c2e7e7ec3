// q4_k: 256 nibbles, with a 6-bit scale and min for each 32.

#ifndef FORMATS_GGUF_Q4_K_H_
#define FORMATS_GGUF_Q4_K_H_

#include "formats/gguf/scheme.h"

namespace moe::gguf {

// The first four numbers have a byte each, from `first`. The others have the
// spare bits of those, and a nibble of bytes 12 to 15.
constexpr Number SixBits(int first, int nibble_shift, int group) {
  if (group < 4) return {.low = {first + group, 0, 6}};
  return {{8 + group, nibble_shift, 4}, {first + group - 4, 6, 2}};
}

inline constexpr Scheme kQ4K = {
    .type = {.format = "q4_k",
             .id = 12,
             .weights = 256,
             .header = {0, 16},
             .codes = {16, 128}},
    .min_factor_byte = 2,
    .code = [](int i) { return Number{.low = Striped(16, 32, 4, i)}; },
    .scale = [](int group) { return SixBits(4, 0, group); },
    .min = [](int group) { return SixBits(8, 4, group); },
};

}  // namespace moe::gguf

#endif  // FORMATS_GGUF_Q4_K_H_

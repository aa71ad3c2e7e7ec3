// q6_k: 256 codes of 6 bits, with a signed byte of scale for each 16.

#ifndef FORMATS_GGUF_Q6_K_H_
#define FORMATS_GGUF_Q6_K_H_

#include "formats/gguf/scheme.h"

namespace moe::gguf {

inline constexpr Scheme kQ6K = {
    .type = {.format = "q6_k",
             .id = 14,
             .weights = 256,
             .header = {208, 2},
             .side = {192, 16},
             .codes = {0, 192}},
    .group = 16,
    .factor_byte = 208,
    .code =
        [](int i) {
          return Number{Striped(0, 64, 4, i), Striped(128, 32, 2, i), 32};
        },
    .scale = [](int group) { return SignedByteAt(192 + group); },
};

}  // namespace moe::gguf

#endif  // FORMATS_GGUF_Q6_K_H_

// q5_k: q4_k with a fifth bit for each code.

#ifndef FORMATS_GGUF_Q5_K_H_
#define FORMATS_GGUF_Q5_K_H_

#include "formats/gguf/q4_k.h"

namespace moe::gguf {

inline constexpr Scheme kQ5K = {
    .type = {.format = "q5_k",
             .id = 13,
             .weights = 256,
             .header = {0, 16},
             .codes = {16, 160}},
    .min_factor_byte = 2,
    .code =
        [](int i) {
          return Number{Striped(48, 32, 4, i), Striped(16, 32, 1, i)};
        },
    .scale = kQ4K.scale,
    .min = kQ4K.min,
};

}  // namespace moe::gguf

#endif  // FORMATS_GGUF_Q5_K_H_

// q3_k: 256 codes of 3 bits, with a 6-bit scale for each 16.

#ifndef FORMATS_GGUF_Q3_K_H_
#define FORMATS_GGUF_Q3_K_H_

#include "formats/gguf/scheme.h"

namespace moe::gguf {

inline constexpr Scheme kQ3K = {
    .type = {.format = "q3_k",
             .id = 11,
             .weights = 256,
             .header = {108, 2},
             .side = {96, 12},
             .codes = {0, 96}},
    .group = 16,
    .factor_byte = 108,
    .code =
        [](int i) {
          return Number{Striped(32, 32, 2, i), Striped(0, 32, 1, i), 4};
        },
    .scale =
        [](int group) {
          return Number{Striped(96, 8, 4, group), Striped(104, 4, 2, group),
                        32};
        },
};

}  // namespace moe::gguf

#endif  // FORMATS_GGUF_Q3_K_H_

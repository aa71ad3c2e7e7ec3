// q4_0: 32 nibbles n for n - 8, and an f16 factor.

#ifndef FORMATS_GGUF_Q4_0_H_
#define FORMATS_GGUF_Q4_0_H_

#include "formats/gguf/scheme.h"

namespace moe::gguf {

inline constexpr Scheme kQ40 = {
    .type = {.format = "q4_0",
             .id = 2,
             .weights = 32,
             .side = {0, 2},
             .codes = {2, 16}},
    .code =
        [](int i) { return Number{.low = Striped(2, 16, 4, i), .zero = 8}; },
};

}  // namespace moe::gguf

#endif  // FORMATS_GGUF_Q4_0_H_

// mxfp4_gguf: 32 E2M1 nibbles, and a power of two. Unlike in mxfp4, no exponent
// stands for NaN, and on every CPU each 32 activations have their own scale.

#ifndef FORMATS_GGUF_MXFP4_GGUF_H_
#define FORMATS_GGUF_MXFP4_GGUF_H_

#include <cstdint>

#include "formats/gguf/scheme.h"

namespace moe::gguf {

inline constexpr int8_t kTwiceE2M1[16] = {0, 1,  2,  3,  4,  6,  8,  12,
                                          0, -1, -2, -3, -4, -6, -8, -12};

inline constexpr Scheme kMxfp4 = {
    .type = {.format = "mxfp4_gguf",
             .id = 39,
             .weights = 32,
             .side = {0, 1},
             .codes = {1, 16}},
    .factor_is_exponent = true,
    .code = [](int i) { return Number{.low = Striped(1, 16, 4, i)}; },
    .table = kTwiceE2M1,
};

}  // namespace moe::gguf

#endif  // FORMATS_GGUF_MXFP4_GGUF_H_

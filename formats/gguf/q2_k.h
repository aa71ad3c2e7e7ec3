// q2_k: 256 codes of 2 bits, with a 4-bit scale and min for each 16.

#ifndef FORMATS_GGUF_Q2_K_H_
#define FORMATS_GGUF_Q2_K_H_

#include "formats/gguf/scheme.h"

namespace moe::gguf {

inline constexpr Scheme kQ2K = {
    .type = {.format = "q2_k",
             .id = 10,
             .weights = 256,
             .header = {80, 4},
             .side = {0, 16},
             .codes = {16, 64}},
    .group = 16,
    .factor_byte = 80,
    .min_factor_byte = 82,
    .code = [](int i) { return Number{.low = Striped(16, 32, 2, i)}; },
    .scale = [](int group) { return Number{.low = {group, 0, 4}}; },
    .min = [](int group) { return Number{.low = {group, 4, 4}}; },
};

}  // namespace moe::gguf

#endif  // FORMATS_GGUF_Q2_K_H_

// iq4_nl: 32 nibbles that choose from a table, and an f16 factor.

#ifndef FORMATS_GGUF_IQ4_NL_H_
#define FORMATS_GGUF_IQ4_NL_H_

#include <cstdint>

#include "formats/gguf/scheme.h"

namespace moe::gguf {

inline constexpr int8_t kIq4Values[16] = {
    -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};

inline constexpr Scheme kIq4Nl = {
    .type = {.format = "iq4_nl",
             .id = 20,
             .weights = 32,
             .side = {0, 2},
             .codes = {2, 16}},
    .code = [](int i) { return Number{.low = Striped(2, 16, 4, i)}; },
    .table = kIq4Values,
};

}  // namespace moe::gguf

#endif  // FORMATS_GGUF_IQ4_NL_H_

// iq4_xs: 256 nibbles for iq4_nl's table, with a 6-bit scale for each 32.

#ifndef FORMATS_GGUF_IQ4_XS_H_
#define FORMATS_GGUF_IQ4_XS_H_

#include "formats/gguf/iq4_nl.h"

namespace moe::gguf {

inline constexpr Scheme kIq4Xs = {
    .type = {.format = "iq4_xs",
             .id = 23,
             .weights = 256,
             .header = {0, 8},
             .codes = {8, 128}},
    .code = [](int i) { return Number{.low = Striped(8, 16, 4, i)}; },
    .table = kIq4Values,
    .scale =
        [](int group) {
          return Number{Striped(4, 1, 4, group), Striped(2, 1, 2, group), 32};
        },
};

}  // namespace moe::gguf

#endif  // FORMATS_GGUF_IQ4_XS_H_

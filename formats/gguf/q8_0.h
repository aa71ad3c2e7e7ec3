// q8_0: 32 signed bytes, and an f16 factor.

#ifndef FORMATS_GGUF_Q8_0_H_
#define FORMATS_GGUF_Q8_0_H_

#include "formats/gguf/scheme.h"

namespace moe::gguf {

inline constexpr Scheme kQ80 = {
    .type = {.format = "q8_0",
             .id = 8,
             .weights = 32,
             .side = {0, 2},
             .codes = {2, 32}},
    .code = [](int i) { return SignedByteAt(2 + i); },
};

}  // namespace moe::gguf

#endif  // FORMATS_GGUF_Q8_0_H_

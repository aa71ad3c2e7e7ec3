// Choosing the scales, tables and codes of int4.

#ifndef FORMATS_INT4_ROUNDING_H_
#define FORMATS_INT4_ROUNDING_H_

#include "moe/formats/format.h"

namespace moe {

// The same words on every CPU.
void RoundToInt4(const Band& band);

}  // namespace moe

#endif  // FORMATS_INT4_ROUNDING_H_

// Between a format's row words and a tensor that holds the same bytes, but
// without the zeros that pad a row of 16-bit values to a whole word.

#ifndef MOE_IO_PLAIN_ROWS_H_
#define MOE_IO_PLAIN_ROWS_H_

#include <cstdint>
#include <optional>

#include "absl/status/status.h"
#include "moe/formats/format.h"
#include "moe/io/element_type.h"
#include "moe/io/safetensors_reader.h"

namespace moe {

// F32, BF16 or F16; U32 for the words of a quantised format.
ElementType ElementTypeFor(const Format& format);

// The float format with these elements, if there is one.
std::optional<Format> FormatFor(ElementType type);

// Reads `count` rows of `cols` elements, from row `first`, and pads each with
// zeros to `stride` bytes.
absl::Status ReadRows(const StoredTensor& tensor, int64_t cols, int64_t first,
                      int64_t count, int64_t stride, void* to);

}  // namespace moe

#endif  // MOE_IO_PLAIN_ROWS_H_

// Turns columns of an array into rows.

#ifndef MOE_PRETRAINED_TRANSPOSE_H_
#define MOE_PRETRAINED_TRANSPOSE_H_

#include <cstddef>
#include <cstdint>

namespace moe::pretrained {

// From [rows, cols] to [cols, rows]. `element_bytes` is 1, 2, 4 or 8.
void Transpose(const std::byte* from, int64_t rows, int64_t cols,
               int64_t element_bytes, std::byte* to);

}  // namespace moe::pretrained

#endif  // MOE_PRETRAINED_TRANSPOSE_H_

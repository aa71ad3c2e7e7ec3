// Turns columns of an array into rows.

#ifndef MOE_PRETRAINED_TRANSPOSE_H_
#define MOE_PRETRAINED_TRANSPOSE_H_

#include <cstddef>
#include <cstdint>

namespace moe::pretrained {

// `count` columns, `step` elements apart, of `length` elements each.
struct Columns {
  const std::byte* first;
  int64_t element_bytes;  // 1, 2, 4 or 8.
  int64_t length;
  int64_t row_stride;  // In bytes.
  int64_t count;
  int64_t step;
};

// Stores column i at `to + i * stride`.
void Transpose(const Columns& from, std::byte* to, int64_t stride);

}  // namespace moe::pretrained

#endif  // MOE_PRETRAINED_TRANSPOSE_H_

// Turning columns into rows, with SIMD: to[c][r] = from[r][c]. Any shape and
// alignment will do. The two arrays must not overlap.

#ifndef MOE_SIMD_TRANSPOSE_H_
#define MOE_SIMD_TRANSPOSE_H_

#include <cstdint>

namespace moe {

// Strides are in words.
void TransposeWords(const uint32_t* from, int64_t from_stride, int64_t rows,
                    int64_t cols, uint32_t* to, int64_t to_stride);

// For arrays with no gaps between rows. `element_bytes` is 1, 2, 4 or 8.
void Transpose(const void* from, int64_t rows, int64_t cols,
               int64_t element_bytes, void* to);

}  // namespace moe

#endif  // MOE_SIMD_TRANSPOSE_H_

// Turning columns into rows, with SIMD: to[c][r] = from[r][c]. Any shape and
// alignment will do. The two arrays must not overlap.

#ifndef MOE_SIMD_TRANSPOSE_H_
#define MOE_SIMD_TRANSPOSE_H_

#include <cstdint>

namespace moe {

// Strides are in words.
void TransposeWords(const uint32_t* from, int64_t from_stride, int64_t rows,
                    int64_t cols, uint32_t* to, int64_t to_stride);

// Strides are in elements, of `element_bytes` each: 1, 2, 4 or 8.
void Transpose(int64_t element_bytes, const void* from, int64_t from_stride,
               int64_t rows, int64_t cols, void* to, int64_t to_stride);

}  // namespace moe

#endif  // MOE_SIMD_TRANSPOSE_H_

// What lets quantised weights take part in products of floats.

#ifndef BACKENDS_CUDA_KERNELS_DEQUANTIZE_H_
#define BACKENDS_CUDA_KERNELS_DEQUANTIZE_H_

#include <cstdint>

#include "backends/cuda/gpu_matrix.h"
#include "moe/base/context.h"
#include "moe/base/tensor.h"

namespace moe::cuda {

// All the groups' padded rows and columns, in the matrix's product type: its
// own memory if it can be, or else decoded into scratch memory. The values of a
// rotated format stay rotated.
ConstTensor AsFloats(Context& context, const GpuMatrix& matrix);

enum class Rotation : uint8_t { kForward, kBack };

// As Rotate and RotateBack of moe/simd/quantize.h, on each block of each row.
// `to` has whole granules, and may be `from`, which is padded with zeros.
void RotateRows(Context& context, Rotation rotation, ConstTensor from,
                Tensor to);

}  // namespace moe::cuda

#endif  // BACKENDS_CUDA_KERNELS_DEQUANTIZE_H_

// What lets quantised weights take part in products of floats.

#ifndef BACKENDS_CUDA_KERNELS_DEQUANTIZE_H_
#define BACKENDS_CUDA_KERNELS_DEQUANTIZE_H_

#include <cstdint>

#include "absl/functional/function_ref.h"
#include "backends/cuda/gpu_matrix.h"
#include "moe/base/context.h"
#include "moe/base/tensor.h"
#include "moe/routing/plan.h"

namespace moe::cuda {

// Calls body(part, weights) for parts of `plan` that cover its groups.
// `weights` has those groups' padded rows and columns, in the matrix's product
// type: its own memory if it can be, or else decoded into scratch memory, a few
// groups at a time. The values of a rotated format stay rotated.
void WithFloats(Context& context, const Plan& plan, const GpuMatrix& matrix,
                absl::FunctionRef<void(const Plan&, ConstTensor)> body);

enum class Rotation : uint8_t { kForward, kBack };

// As Rotate and RotateBack of moe/simd/quantize.h, on each block of each row.
// `to` has whole granules, and may be `from`, which is padded with zeros.
void RotateRows(Context& context, Rotation rotation, ConstTensor from,
                Tensor to);

}  // namespace moe::cuda

#endif  // BACKENDS_CUDA_KERNELS_DEQUANTIZE_H_

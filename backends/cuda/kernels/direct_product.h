// The product for small batches, which is limited by reading the weights: one
// kernel gathers, decodes any format, multiplies and applies the epilogue.

#ifndef BACKENDS_CUDA_KERNELS_DIRECT_PRODUCT_H_
#define BACKENDS_CUDA_KERNELS_DIRECT_PRODUCT_H_

#include "backends/cuda/gpu_matrix.h"
#include "backends/cuda/kernels/activation.h"
#include "moe/base/context.h"
#include "moe/routing/plan.h"

namespace moe::cuda {

// Whether a grouped GEMM would be slower. It depends only on sizes that the
// host knows.
bool SuitsDirectProduct(const Plan& plan, const GpuMatrix& matrix);

// Applies `epilogue` to W_e . x[r or t]. If the matrix's products are in bf16,
// then `x` is bf16 too, aligned, and has the matrix's padded columns. For a
// rotated format it is rotated.
void DirectProduct(Context& context, const Plan& plan, ConstTensor x, By by,
                   const GpuMatrix& matrix, const Epilogue& epilogue);

}  // namespace moe::cuda

#endif  // BACKENDS_CUDA_KERNELS_DIRECT_PRODUCT_H_

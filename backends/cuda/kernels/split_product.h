// Products of bf16 inputs with one small f32 matrix, such as a router's, on
// tensor cores. An f32 value is the sum of three bf16, so no product is
// rounded.

#ifndef BACKENDS_CUDA_KERNELS_SPLIT_PRODUCT_H_
#define BACKENDS_CUDA_KERNELS_SPLIT_PRODUCT_H_

#include "backends/cuda/gpu_matrix.h"
#include "backends/cuda/kernels/activation.h"
#include "backends/cuda/kernels/gemm_setup.h"
#include "moe/base/context.h"

namespace moe::cuda {

// Whether the functions below apply to `x`, or to its gradient. A few rows
// are left to the direct product.
bool SuitsSplitProduct(const Plan& plan, const GpuMatrix& matrix,
                       ConstTensor x);

// Applies `epilogue` to W . x[t].
void SplitProduct(Context& context, const Plan& plan, ConstTensor x,
                  const GpuMatrix& matrix, const Epilogue& epilogue);

// As SumOuterProducts, for f32 `grad_outputs`.
void SumSplitOuterProducts(Context& context, const Plan& plan,
                           ConstTensor grad_outputs, ConstTensor x,
                           const WeightGradient& gradient);

// Returns grad_outputs[t] . W in scratch memory, for a gradient that is to be
// stored in bf16. Both factors are rounded to that.
ConstTensor MultiplyBackRounded(Context& context, const Plan& plan,
                                ConstTensor grad_outputs,
                                const GpuMatrix& matrix);

}  // namespace moe::cuda

#endif  // BACKENDS_CUDA_KERNELS_SPLIT_PRODUCT_H_

// Describes a plan's products to the grouped GEMM, on the GPU, so that the host
// never waits to learn the size of a group. All tensors meet the alignment
// rules of backends/cuda/gemm.h.

#ifndef BACKENDS_CUDA_KERNELS_GEMM_SETUP_H_
#define BACKENDS_CUDA_KERNELS_GEMM_SETUP_H_

#include <cstdint>

#include "moe/base/context.h"
#include "moe/base/tensor.h"
#include "moe/routing/plan.h"

namespace moe::cuda {

// `weights` holds each group's matrix W_e in turn.

// outputs[r] = W_e . inputs[r]. The outputs may be f32 with any inputs.
void MultiplyRows(Context& context, const Plan& plan, ConstTensor inputs,
                  ConstTensor weights, Tensor outputs);

// grad_inputs[r] = grad_outputs[r] . W_e
void MultiplyRowsBack(Context& context, const Plan& plan,
                      ConstTensor grad_outputs, ConstTensor weights,
                      Tensor grad_inputs);

// Where the gradient of a matrix goes. It needs no alignment or padding.
struct WeightGradient {
  Tensor values;   // Contiguous, with each group's rows in turn.
  bool overwrite;  // Or else add.
};

// The sum, over each group's rows, of grad_outputs[r] times inputs[r]. That of
// a group with no rows is exactly zero. A row of `grad_outputs` may be several
// `terms` side by side, which stand for their sum.
void SumOuterProducts(Context& context, const Plan& plan,
                      ConstTensor grad_outputs, ConstTensor inputs,
                      const WeightGradient& gradient, int terms = 1);

}  // namespace moe::cuda

#endif  // BACKENDS_CUDA_KERNELS_GEMM_SETUP_H_

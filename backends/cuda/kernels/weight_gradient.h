// The gradient of a matrix of any shape, from products that take only whole
// vectors.

#ifndef BACKENDS_CUDA_KERNELS_WEIGHT_GRADIENT_H_
#define BACKENDS_CUDA_KERNELS_WEIGHT_GRADIENT_H_

#include "backends/cuda/layout.h"
#include "moe/base/context.h"

namespace moe::cuda {

// Where it goes. It needs no alignment or padding.
struct WeightGradient {
  Tensor values;   // Contiguous, with each group's rows in turn.
  bool overwrite;  // Or else add.
};

// The sum, over each group's rows, of grad_outputs[r] times inputs[r], which
// are prepared. That of a group with no rows is exactly zero. A row of
// `grad_outputs` may be several `terms` side by side, which stand for their
// sum.
void FindWeightGradient(Context& context, const Plan& plan,
                        PlanRows grad_outputs, PlanRows inputs,
                        const WeightGradient& gradient, int terms = 1);

}  // namespace moe::cuda

#endif  // BACKENDS_CUDA_KERNELS_WEIGHT_GRADIENT_H_

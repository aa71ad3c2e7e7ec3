// The gradient of a stack of matrices: for each group, the sum over its rows of
// the outer product of an output's gradient and an input. It runs on the same
// tile kernels, with the rows as the reduction axis.

#ifndef BACKENDS_HIGHWAY_WEIGHT_GRADIENT_H_
#define BACKENDS_HIGHWAY_WEIGHT_GRADIENT_H_

#include <cstdint>

#include "backends/highway/cpu_matrix.h"
#include "moe/base/context.h"
#include "moe/parameters/gradients.h"
#include "moe/routing/plan.h"

namespace moe {

struct GradientFactor {
  ConstTensor tensor;  // In the type of the matrix's float tiles.
  const int32_t*
      index;  // The tensor's row for each of the plan's; null for the same.
};

// `grad_out` has its columns in the order of the matrix's panels.
void AddWeightGradient(Context& context, const Plan& plan,
                       const CpuMatrix& matrix, GradientFactor grad_out,
                       GradientFactor in, Gradients::Sink sink);

}  // namespace moe

#endif  // BACKENDS_HIGHWAY_WEIGHT_GRADIENT_H_

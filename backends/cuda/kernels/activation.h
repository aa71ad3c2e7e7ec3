// The steps that follow a product, and their gradient. A gated pre-activation
// has the gates in its first half of columns.

#ifndef BACKENDS_CUDA_KERNELS_ACTIVATION_H_
#define BACKENDS_CUDA_KERNELS_ACTIVATION_H_

#include <span>

#include "moe/base/context.h"
#include "moe/base/tensor.h"
#include "moe/math/activation.h"
#include "moe/routing/plan.h"

namespace moe::cuda {

// pre[r] = product[r] + bias[e] + addend[r], and hidden[r] =
// activation(pre[r]).
struct Epilogue {
  ConstTensor bias;  // f32, a row for each group; or absent.
  Activation activation;
  bool gated = false;
  Tensor hidden;
  Tensor pre;          // May be absent.
  ConstTensor addend;  // So may this.
};

// `product` may be the memory of `hidden` or of `pre`.
void ApplyEpilogue(Context& context, const Plan& plan, ConstTensor product,
                   const Epilogue& epilogue);

// For a sum of w * (W_e . activation(pre[r]) + bias[e]).
struct ActivationGradient {
  Activation activation;
  bool gated;
  ConstTensor pre;
  ConstTensor grad_rows;    // The sum's gradient, by row,
  ConstTensor grad_hidden;  // and that times W_e.
  ConstTensor bias;         // May be absent.

  Tensor grad_pre;
  Tensor weighted_hidden;         // w * activation(pre[r]), if it is present.
  std::span<float> grad_weights;  // Unless it is empty.
};

void ActivateBackward(Context& context, const Plan& plan,
                      const ActivationGradient& gradient);

}  // namespace moe::cuda

#endif  // BACKENDS_CUDA_KERNELS_ACTIVATION_H_

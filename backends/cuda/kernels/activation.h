// The steps that follow a product, and their gradient. A gated pre-activation
// has the gates in its first half of columns.

#ifndef BACKENDS_CUDA_KERNELS_ACTIVATION_H_
#define BACKENDS_CUDA_KERNELS_ACTIVATION_H_

#include <span>

#include "backends/cuda/layout.h"
#include "moe/base/context.h"
#include "moe/base/tensor.h"
#include "moe/math/activation.h"
#include "moe/routing/plan.h"

namespace moe::cuda {

// pre[r] = product[r] + bias[e] + addend[r], and hidden[r] =
// activation(pre[r]).
struct Epilogue {
  bool adds() const { return bias.present() || addend.present(); }
  // Whether `hidden` is just the product, and is all that is wanted.
  bool only_stores() const {
    return activation.function == Activation::Function::kIdentity && !gated &&
           !adds() && !pre.present();
  }

  ConstTensor bias;  // f32, a row for each group; or absent.
  Activation activation;
  bool gated = false;
  Tensor hidden;
  Tensor pre;          // May be absent.
  ConstTensor addend;  // So may this.
};

// `product` may be the memory of `hidden` or of `pre`.
void ApplyEpilogue(Context& context, const Plan& plan, ConstTensor product,
                   Epilogue epilogue);

// For a sum of w * W_e . activation(pre[r]).
struct ActivationGradient {
  Activation activation;
  bool gated;
  ConstTensor pre;

  Tensor grad_pre;
  Tensor weighted_hidden;         // w * activation(pre[r]), if it is present.
  std::span<float> grad_weights;  // Unless it is empty.
};

// `grad_hidden` is the sum's gradient times W_e.
void ActivateBackward(Context& context, const Plan& plan,
                      ConstTensor grad_hidden,
                      const ActivationGradient& gradient);

// sums[r] += rows[r] . bias[e], if there are both.
void AddDotsWithBias(Context& context, const Plan& plan, PlanRows rows,
                     ConstTensor bias, std::span<float> sums);

}  // namespace moe::cuda

#endif  // BACKENDS_CUDA_KERNELS_ACTIVATION_H_

// The parts of the byte model that are not MoE layers or products: its
// normalisation and its loss, with their gradients. All tensors are f32, and
// results lie in the context's scratch memory.

#ifndef TOOLS_TRAINING_DENSE_MATH_H_
#define TOOLS_TRAINING_DENSE_MATH_H_

#include <cstdint>
#include <span>

#include "moe/base/context.h"
#include "moe/base/tensor.h"

namespace moe {

// Rows scaled to a root mean square of 1.
struct RmsNorm {
  RmsNorm(Context& context, ConstTensor x);

  // Adds the gradient of the input to `grad_x`, given that of `rows`.
  void Backward(Context& context, ConstTensor grad_rows, Tensor grad_x) const;

  Tensor rows;
  std::span<float> scales;
};

// Returns the mean cross-entropy in nats, and replaces `logits` by its
// gradient.
double CrossEntropy(Context& context, Tensor logits,
                    std::span<const uint8_t> targets);

// y += x
void AddRows(Context& context, ConstTensor x, Tensor y);

}  // namespace moe

#endif  // TOOLS_TRAINING_DENSE_MATH_H_

// The auxiliary losses of a pass whose backward pass the caller drives. They
// are computed on the host, so after a pass on a GPU they wait for it.

#ifndef PYTHON_BINDING_LOSSES_H_
#define PYTHON_BINDING_LOSSES_H_

#include <vector>

#include "python/binding/layer.h"

namespace moe::python {

// From the balance, sequence balance and z weights.
AuxiliaryWeights LossWeights(const std::vector<double>& weights);

// Returns the loss, and keeps its gradient in `grad_logits` unless that is
// null.
double AuxiliaryLoss(const Call& call, const Cache& cache,
                     const AuxiliaryWeights& weights,
                     std::vector<float>* grad_logits);

// `grad_logits` times `grad_loss`, in scratch memory. Absent if it is empty.
Tensor ScaledGradient(const Call& call, const std::vector<float>& grad_logits,
                      float grad_loss);

}  // namespace moe::python

#endif  // PYTHON_BINDING_LOSSES_H_

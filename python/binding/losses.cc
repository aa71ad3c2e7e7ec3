#include "python/binding/losses.h"

#include <algorithm>
#include <cstdint>
#include <vector>

namespace moe::python {

AuxiliaryWeights LossWeights(const std::vector<double>& weights) {
  return {weights.at(0), weights.at(1), weights.at(2)};
}

double AuxiliaryLoss(const Call& call, const Cache& cache,
                     const AuxiliaryWeights& weights,
                     std::vector<float>* grad_logits) {
  const RouterLogits logits = RouterLogits::Of(call.layer(), cache);
  Tensor grad;
  if (grad_logits != nullptr) {
    grad_logits->resize(logits.logits.rows * logits.logits.cols);
    grad = {grad_logits->data(), logits.logits.rows, logits.logits.cols};
  }
  return Take(ComputeAuxiliaryLosses(call.context(), logits, weights, grad))
      .total();
}

Tensor ScaledGradient(const Call& call, const std::vector<float>& grad_logits,
                      float grad_loss) {
  if (grad_logits.empty()) return {};
  const auto scaled = call.scratch().Allocate<float>(std::ssize(grad_logits));
  std::ranges::transform(grad_logits, scaled.begin(),
                         [&](float value) { return value * grad_loss; });
  const int64_t experts = call.layer().routed_experts();
  return {scaled.data(), std::ssize(scaled) / experts, experts};
}

}  // namespace moe::python

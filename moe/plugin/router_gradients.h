// Where a router's backward pass puts its gradients. All are f32, start at
// zero, and are added to. The layer carries them on to the weights and the
// input.

#ifndef MOE_PLUGIN_ROUTER_GRADIENTS_H_
#define MOE_PLUGIN_ROUTER_GRADIENTS_H_

#include <algorithm>
#include <atomic>
#include <span>

#include "moe/base/tensor.h"
#include "moe/parameters/parameter.h"

namespace moe {

struct RouterGradients {
  struct OfParameter {
    const Parameter* parameter;
    std::span<float> values;
    bool asked_for;
  };

  // Of a parameter from Router::Setup::AddParameter, in its row-major shape.
  // Sum over tokens on one thread, or the bits would depend on the threads.
  std::span<float> Of(const Parameter& parameter) const {
    OfParameter& entry =
        *std::ranges::find(parameters, &parameter, &OfParameter::parameter);
    std::atomic_ref(entry.asked_for).store(true, std::memory_order_relaxed);
    return entry.values;
  }

  // Shaped like the RouterInput's members of the same names.
  Tensor logits;
  Tensor extra_logits;
  Tensor x;
  std::span<const Tensor> projections;

  std::span<OfParameter> parameters;
};

using LogitGradients = RouterGradients;

}  // namespace moe

#endif  // MOE_PLUGIN_ROUTER_GRADIENTS_H_

// The step from a layer's input to its router's f32 logits:
//
//   z = cap(W . norm(x) + b), where the norm, the bias and the cap are options.

#ifndef MOE_LAYER_ROUTER_PROJECTION_H_
#define MOE_LAYER_ROUTER_PROJECTION_H_

#include <cstdint>
#include <string>

#include "absl/status/status.h"
#include "moe/base/context.h"
#include "moe/config/options.h"
#include "moe/device/kernels.h"
#include "moe/parameters/gradients.h"
#include "moe/parameters/parameter_set.h"
#include "moe/plugin/backend.h"

namespace moe {

struct RouterStageSetup {
  std::string prefix;  // Of the parameters' names.
  int64_t d_model;
  int64_t experts;
  int64_t top_k;
  Options& options;
  const Backend& backend;
  ParameterSet& parameters;
  std::string router_name;  // For messages.
  int64_t seed = 0;
};

class RouterProjection {
 public:
  RouterProjection(const RouterStageSetup& setup, int64_t outputs);

  absl::Status Forward(Context& context, ConstTensor x, Tensor logits) const;

  // Overwrites `grad_logits`, and adds to `grad_x` if it is present.
  absl::Status Backward(Context& context, ConstTensor x, ConstTensor logits,
                        Tensor grad_logits, Tensor grad_x,
                        Gradients& gradients) const;

  bool HasTrackedParameter(const Gradients& gradients) const;

 private:
  // norm(x) = x / sqrt(sum of squares + H * epsilon) * scale, in scratch
  // memory.
  ConstTensor Normalize(Context& context, ConstTensor x) const;
  InputNorm NormOn(const Context& context) const;

  const Backend& backend_;
  Linear linear_;
  float cap_;
  const HostParameter* input_scale_ = nullptr;
  float norm_epsilon_;
};

}  // namespace moe

#endif  // MOE_LAYER_ROUTER_PROJECTION_H_

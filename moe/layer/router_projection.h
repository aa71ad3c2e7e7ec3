// A step from a layer's input to f32 values that its router reads, such as the
// logits:
//
//   z = cap(W . norm(x) + b)
//
// The norm, the bias and the cap are options, of the one named "weight" alone.

#ifndef MOE_LAYER_ROUTER_PROJECTION_H_
#define MOE_LAYER_ROUTER_PROJECTION_H_

#include <cstdint>
#include <span>
#include <string>

#include "absl/status/status.h"
#include "moe/base/context.h"
#include "moe/config/options.h"
#include "moe/device/kernels.h"
#include "moe/parameters/gradients.h"
#include "moe/parameters/parameter_set.h"
#include "moe/plugin/backend.h"
#include "moe/plugin/router.h"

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
  // What the router asked for in its Setup.
  std::span<const Router::Setup::Projection> projections = {};
  std::span<const Parameter* const> own_parameters = {};
};

class RouterProjection {
 public:
  static constexpr const char* kMain = "weight";

  RouterProjection(const RouterStageSetup& setup,
                   const Router::Setup::Projection& spec);

  int64_t outputs() const { return linear_.weight->spec().rows(); }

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
  float cap_ = 0;
  const HostParameter* input_scale_ = nullptr;
  float norm_epsilon_ = 0;
};

}  // namespace moe

#endif  // MOE_LAYER_ROUTER_PROJECTION_H_

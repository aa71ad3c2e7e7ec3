// A backend runs grouped matrix products: two fused operations and their
// gradients. It knows nothing of routers or of kinds of expert.
//
// Below, row r of `plan` belongs to group e and token t and has weight w. The
// layer has checked all shapes. Results have the same bits for any number of
// threads. Operations are const and may run concurrently, each with its own
// context, whose scratch memory they leave as they found it.
//
// A backend that runs on a device gets that device's context, and tensors and
// plans in its memory. It queues its work and does not wait.

#ifndef MOE_PLUGIN_BACKEND_H_
#define MOE_PLUGIN_BACKEND_H_

#include <cstdint>
#include <memory>
#include <span>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "moe/base/context.h"
#include "moe/base/tensor.h"
#include "moe/config/config.h"
#include "moe/config/options.h"
#include "moe/math/activation.h"
#include "moe/parameters/gradients.h"
#include "moe/parameters/host_parameter.h"
#include "moe/parameters/parameter.h"
#include "moe/plugin/registry.h"
#include "moe/routing/plan.h"

namespace moe {

// z = W_e . x + b_e
struct Linear {
  const Parameter* weight = nullptr;    // [groups, out, in], from NewMatrix.
  const HostParameter* bias = nullptr;  // [groups, out], or null.
  // For an adapter's part; may be absent. Project adds addend[r] to z, so it
  // has the columns of a pre-activation. ProjectAndSumBackward adds it to
  // grad_y[t] . W_e, so there it has those of the hidden values.
  ConstTensor addend = {};
};

// One of several plain products of the same input.
struct Projection {
  Linear linear;
  Tensor y;
};

class Backend {
 public:
  static constexpr std::string_view kKind = "backend";

  struct Setup {
    Options& options;
  };

  virtual ~Backend() = default;

  // The device to run on, or null for the host. Called once, before any matrix
  // is written, and not at all for a layer that is only described.
  virtual absl::StatusOr<Device*> OpenDevice() const { return nullptr; }

  // Storage for a matrix that the operations below will multiply by.
  virtual std::unique_ptr<Parameter> NewMatrix(ParameterSpec spec) const = 0;

  // The type to give the values that pass between two products in `format`.
  virtual DType ActivationType(const Format& format) const = 0;

  // The narrowest type that `y` and `grad_x` below may have, with a matrix in
  // `format`. f32 always does.
  virtual DType SumType(const Format& /*format*/) const { return DType::kF32; }

  // The columns that a pre-activation of this matrix needs. For a gated matrix
  // their order is the backend's own. For a plain one it is the order of the
  // outputs, and a tensor of just that many columns will do as well.
  virtual int64_t PreActivationWidth(const ParameterSpec& spec) const = 0;

  // hidden[r] = activation(linear(x[t])). Also keeps linear(x[t]) in pre[r], if
  // `pre` is present. `hidden` may then be absent.
  virtual absl::Status Project(Context& context, const Plan& plan,
                               ConstTensor x, const Linear& linear,
                               const Activation& activation, Tensor hidden,
                               Tensor pre) const = 0;

  // y[r] = linear(x[t]) for each projection. A backend that has to convert its
  // input can do so once for them all.
  virtual absl::Status ProjectEach(
      Context& context, const Plan& plan, ConstTensor x,
      std::span<const Projection> projections) const;

  // y[t] += w * linear(hidden[r]), in the order of the rows.
  virtual absl::Status ProjectAndSum(Context& context, const Plan& plan,
                                     ConstTensor hidden, const Linear& linear,
                                     Tensor y) const = 0;

  // The gradient of ProjectAndSum and of the activation before it, which is
  // recomputed from `pre`. Writes grad_pre[r] and, unless it is empty,
  // grad_weights[r]; adds to the tracked gradients of `linear`.
  virtual absl::Status ProjectAndSumBackward(
      Context& context, const Plan& plan, ConstTensor pre,
      const Activation& activation, bool gated, const Linear& linear,
      ConstTensor grad_y, Tensor grad_pre, std::span<float> grad_weights,
      Gradients& gradients) const = 0;

  // The gradient of Project's linear part. Adds to grad_x[t], if it is present,
  // and to the tracked gradients of `linear`.
  virtual absl::Status ProjectBackward(Context& context, const Plan& plan,
                                       ConstTensor x, const Linear& linear,
                                       ConstTensor grad_pre, Tensor grad_x,
                                       Gradients& gradients) const = 0;
};

absl::StatusOr<std::unique_ptr<Backend>> NewBackend(
    const BackendConfig& config);

}  // namespace moe

#define MOE_REGISTER_BACKEND(Plugin, name, summary) \
  MOE_REGISTER(::moe::Backend, Plugin, name, summary)

#endif  // MOE_PLUGIN_BACKEND_H_

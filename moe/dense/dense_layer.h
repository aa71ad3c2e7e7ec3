// A linear layer, y = x . W^T + b, on the kernels of the experts: any format,
// any backend, and weights that are written, borrowed or viewed.
//
//   auto q = DenseLayer::Create({.inputs = 2048, .outputs = 4096});
//   q->weight().Assign(context, values);
//   q->Forward(context, x, y);
//
// Const methods are safe to call from many threads, each with its own Context.
// Tensors are in the memory of the backend's device, and results on it are
// queued on the context's stream.

#ifndef MOE_DENSE_DENSE_LAYER_H_
#define MOE_DENSE_DENSE_LAYER_H_

#include <cstdint>
#include <memory>
#include <span>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "moe/base/context.h"
#include "moe/base/tensor.h"
#include "moe/config/config.h"
#include "moe/parameters/gradients.h"
#include "moe/parameters/parameter_set.h"
#include "moe/plugin/backend.h"

namespace moe {

struct DenseConfig {
  int64_t inputs = 0;
  int64_t outputs = 0;
  Format weights = {};
  bool bias = false;
  BackendConfig backend = {};
};

class DenseLayer {
 public:
  struct Output {
    const DenseLayer& layer;
    Tensor y;
  };

  // It refuses to run until each parameter has values.
  static absl::StatusOr<DenseLayer> Create(const DenseConfig& config);

  // Writes `y`, [T, outputs], which must not overlap `x`. Both are f32 or bf16.
  absl::Status Forward(Context& context, ConstTensor x, Tensor y) const;
  // The same for layers of one backend that take the same input, such as
  // attention's Q, K and V. Those of one format round it only once.
  static absl::Status Forward(Context& context, ConstTensor x,
                              std::span<const Output> outputs);

  // Writes `grad_x`, which is f32, if it is present, and adds to `gradients`.
  absl::Status Backward(Context& context, ConstTensor x, ConstTensor grad_y,
                        Tensor grad_x, Gradients& gradients) const;
  // The same for a layer that is frozen, which needs no input.
  absl::Status BackwardInput(Context& context, ConstTensor grad_y,
                             Tensor grad_x) const;

  // "weight", [outputs, inputs], and any "bias". Writing one must not overlap
  // any other call.
  ParameterSet& parameters() { return parameters_; }
  const ParameterSet& parameters() const { return parameters_; }
  Parameter& weight() { return parameters_[0]; }
  // Null if there is none.
  Parameter* bias() { return config_.bias ? &parameters_[1] : nullptr; }

  const DenseConfig& config() const { return config_; }

 private:
  DenseLayer() = default;

  // Checks a call, whose `y` is the output or its gradient.
  absl::Status Check(Context& side, ConstTensor x, ConstTensor y) const;
  // Runs `body` in the context of the layer's device.
  absl::Status Run(Context& context,
                   absl::FunctionRef<absl::Status(Context&)> body) const;

  DenseConfig config_;
  std::unique_ptr<Backend> backend_;
  Device* device_ = nullptr;
  ParameterSet parameters_;
  Linear linear_;
};

}  // namespace moe

#endif  // MOE_DENSE_DENSE_LAYER_H_

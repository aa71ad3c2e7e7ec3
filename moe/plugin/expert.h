// A kind of expert declares its parameters and says which backend operations
// make up its network. One object stands for all the experts of a layer.
//
// The constructor takes a Setup, reads its options and adds its parameters,
// which get their values afterwards. Forward and Backward are const and may
// run concurrently.

#ifndef MOE_PLUGIN_EXPERT_H_
#define MOE_PLUGIN_EXPERT_H_

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "moe/base/context.h"
#include "moe/base/tensor.h"
#include "moe/config/options.h"
#include "moe/parameters/gradients.h"
#include "moe/parameters/parameter_set.h"
#include "moe/plugin/backend.h"
#include "moe/plugin/registry.h"
#include "moe/plugin/saved_tensors.h"
#include "moe/routing/plan.h"

namespace moe {

struct LinearShape {
  int64_t outputs;  // A gated matrix has twice as many rows.
  int64_t inputs;
  bool gated = false;
  bool bias = false;
  bool frozen = false;
};

class Expert {
 public:
  static constexpr std::string_view kKind = "expert";

  struct Setup {
    // Adds "<prefix>.<name>", a matrix for each expert, and
    // "<prefix>.<name>_bias". The option "<name>_weights" gives the matrix a
    // format of its own.
    Linear AddLinear(std::string_view name, const LinearShape& shape) const;

    std::string prefix;
    int64_t count;
    int64_t d_model;
    int64_t hidden;
    Format weights;
    bool routed;  // Or else every token uses all of it.
    Options& options;
    const Backend& backend;  // Outlives the expert.
    ParameterSet& parameters;
  };

  virtual ~Expert() = default;

  // Whether it leaves all work on tensors and plans to the backend and to
  // moe/device/rows.h. Otherwise a backend on a device is refused.
  virtual bool RunsOnDevices() const { return false; }

  // `y` and `grad_x` below are f32, or of this type. With bf16, a layer can sum
  // in its caller's own tensors.
  virtual DType SumType() const { return DType::kF32; }

  // y[t] += w * expert_e(x[t]) for each row of `plan`. If `saved` is not null,
  // Backward will follow.
  virtual absl::Status Forward(Context& context, const Plan& plan,
                               ConstTensor x, Tensor y,
                               SavedTensors* saved) const = 0;

  // Adds to `grad_x` if it is present, and to the tracked gradients.
  // Writes the gradient of each row's weight, unless `grad_weights` is empty.
  virtual absl::Status Backward(Context& context, const Plan& plan,
                                ConstTensor x, const SavedTensors& saved,
                                ConstTensor grad_y, Tensor grad_x,
                                std::span<float> grad_weights,
                                Gradients& gradients) const = 0;
};

}  // namespace moe

#define MOE_REGISTER_EXPERT(Plugin, name, summary) \
  MOE_REGISTER(::moe::Expert, Plugin, name, summary)

#endif  // MOE_PLUGIN_EXPERT_H_

// AdamW as in torch.optim.AdamW, for the parameters of one ParameterSet, and
// their gradients. For 16-bit weights it keeps f32 master weights, so that
// small steps add up. A step reads the gradients for their norm. Then one pass
// over memory updates everything and refreshes the backend's packed weights,
// and has the same bits for any number of threads.
//
// An expert that got no token has a gradient of zero, and still decays and
// moves with its momentum. For one thread at a time.
//
// A parameter that lives on a device is stepped there, on the context's stream.

#ifndef MOE_TRAINING_ADAMW_H_
#define MOE_TRAINING_ADAMW_H_

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "moe/base/context.h"
#include "moe/base/mirror.h"
#include "moe/math/adamw.h"
#include "moe/parameters/gradients.h"
#include "moe/parameters/parameter.h"
#include "moe/parameters/parameter_set.h"

namespace moe {

// The defaults are PyTorch's.
struct AdamWOptions {
  absl::Status Check() const;

  double learning_rate = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  double weight_decay = 0.01;
};

// What AdamW keeps for one parameter: f32 arrays of its shape. Those on a
// device are copied to main memory when they are asked for.
class AdamWState {
 public:
  enum Array : uint8_t { kFirstMoment, kSecondMoment, kMasterWeights, kArrays };

  explicit AdamWState(Parameter& parameter) : parameter_(&parameter) {}

  Parameter& parameter() const { return *parameter_; }
  int64_t steps() const { return steps_; }
  // Empty before the first step. An f32 parameter is its own master weights,
  // and that array stays empty.
  std::span<const float> values(Array array) const {
    return View(array, Mirror::Use::kRead);
  }
  // False if there are none, or once somebody else has written the parameter.
  // The next step then starts from the parameter's values.
  bool master_is_current() const {
    return has_master() && version_ == parameter_->version();
  }

  // Of the arrays that Prepare has yet to allocate.
  int64_t BytesToCome() const;
  // Allocates the arrays and brings the master weights up to date.
  absl::Status Prepare(Context& context);
  // After Prepare(). `gradient` is on the side that the parameter lives on.
  void Step(Context& context, const AdamWOptions& options,
            std::span<const float> gradient, float gradient_scale);

  // To resume: after Prepare(), set the steps and fill the arrays.
  void set_steps(int64_t steps) { steps_ = steps; }
  std::span<float> mutable_values(Array array) {
    return View(array, Mirror::Use::kUpdate);
  }

 private:
  bool has_master() const {
    return parameter_->spec().format.scalar() != Scalar::kF32;
  }
  // Where the arrays start on the parameter's side, to be changed.
  AdamWArrays Arrays(const float* gradient) const;
  // The array, or nothing if it is not kept.
  std::span<float> View(Array array, Mirror::Use use) const;

  Parameter* parameter_;
  std::unique_ptr<Mirror> arrays_;
  int64_t steps_ = 0;
  int64_t version_ = -1;
};

class AdamW {
 public:
  // Trains every trainable parameter but the `frozen`, which cost no memory
  // and no time. A name stands for the parameter of that name, or for all that
  // start with it and a dot: "experts" freezes "experts.down". An unknown name
  // is refused, and so are quantised weights that are not frozen. The
  // parameters must outlive the optimizer.
  static absl::StatusOr<AdamW> Create(ParameterSet& parameters,
                                      std::span<const std::string> frozen = {});

  // Takes over the moments of the parameters that both optimizers train.
  void InheritState(AdamW previous);

  // For backward passes to add to.
  Gradients& gradients();
  // Takes no time.
  void ZeroGradients();

  // One for each parameter that is trained, in the order of the set.
  std::span<AdamWState> states() { return states_; }
  std::span<const AdamWState> states() const { return states_; }

  // The sum of the squares of the gradients, as the next step will see them. It
  // counts the other ranks' experts, if any, so all ranks call it. A sum that
  // is not finite is an OutOfRange error, which names a parameter.
  absl::StatusOr<double> SquaredGradientNorm(Context& context);
  // Multiplies the gradients. To save a pass, that is left to the next step,
  // unless gradients() comes first.
  void ScaleGradients(double factor) { gradient_scale_ *= factor; }

  // An error if main memory has no room for the state that is yet to be made.
  absl::Status CheckRoom() const;

  // Steps, then zeroes the gradients. On ranks, all step or none does.
  //
  // Gradients whose norm is not finite are an OutOfRange error. They are
  // zeroed, and the weights, the moments and the steps stay as they were.
  absl::Status Step(Context& context, const AdamWOptions& options) {
    return ClipAndStep(context, options, 0).status();
  }
  // The same after clipping to `max_norm`, unless that is 0, with no further
  // pass over the gradients. Returns their norm before.
  absl::StatusOr<double> ClipAndStep(Context& context,
                                     const AdamWOptions& options,
                                     double max_norm);

 private:
  AdamW() = default;

  // All that is likely to fail, before any weight has changed.
  absl::Status Prepare(Context& context, const AdamWOptions& options);

  // On the side that the parameter lives on.
  std::span<float> GradientOf(const AdamWState& state, Context& context);

  Gradients gradients_;
  std::vector<AdamWState> states_;
  double gradient_scale_ = 1;
  const Partition* partition_ = nullptr;
};

// As torch.nn.utils.clip_grad_norm_: scales the gradients of all `optimizers`
// so that their joint norm is at most `max_norm`, and returns the norm before.
// A norm that is not finite is an error, and changes nothing.
absl::StatusOr<double> ClipByGlobalNorm(Context& context,
                                        std::span<AdamW* const> optimizers,
                                        double max_norm);

}  // namespace moe

#endif  // MOE_TRAINING_ADAMW_H_

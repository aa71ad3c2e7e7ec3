// What a device does for a layer besides its backend's products: the steps
// that the layer otherwise runs on the host.
//
// Each call queues its work on the stream of `context`, which is a device's,
// and does not wait. Every tensor, span and plan is in the device's memory.
// Results have the same bits on every run.

#ifndef MOE_DEVICE_KERNELS_H_
#define MOE_DEVICE_KERNELS_H_

#include <cstdint>
#include <memory>
#include <span>

#include "absl/functional/function_ref.h"
#include "moe/base/arena.h"
#include "moe/base/context.h"
#include "moe/base/tensor.h"
#include "moe/math/adamw.h"
#include "moe/parameters/parameter.h"
#include "moe/routing/gating.h"
#include "moe/routing/plan.h"
#include "moe/routing/routing.h"

namespace moe {

// A top-K router and the logits that it is to route by.
struct DeviceGate {
  Gating gating;
  int64_t top_k;
  ConstTensor logits;                     // [T, E], f32.
  std::span<const float> selection_bias;  // [E], or empty.
  std::span<const float> expert_scale;    // [E], or empty.
  bool replays;       // The experts are given, and only weighed.
  DType weight_type;  // The weights are rounded to this.
};

// Of RouterProjection's input norm.
struct InputNorm {
  std::span<const float> scale;
  float epsilon;
};

// A stream of its own, whose work can be recorded in a graph and replayed.
class Recorder {
 public:
  virtual ~Recorder() = default;

  // For Context::set_stream.
  virtual void* stream() const = 0;
  // Replaces the graph by what `body` queues, which does not run.
  virtual void Record(absl::FunctionRef<void()> body) = 0;
  // Queues the graph.
  virtual void Replay() = 0;
};

class DeviceKernels {
 public:
  // The most experts that Route and Sort take.
  static constexpr int64_t kMostExperts = 2048;

  virtual ~DeviceKernels() = default;

  // to[r] = from[picks[r]], converted, or 0 where the pick is negative. Empty
  // picks take the rows in order.
  virtual void CopyRows(Context& context, ConstTensor from,
                        std::span<const int64_t> picks, Tensor to) const = 0;

  // As in moe/device/rows.h.
  virtual void GatherRows(Context& context, const Plan& plan, ConstTensor from,
                          Tensor to) const = 0;
  virtual void SumRows(Context& context, const Plan& plan, ConstTensor from,
                       By by, Tensor y) const = 0;
  virtual void DotRows(Context& context, const Plan& plan, ConstTensor a,
                       ConstTensor b, By by,
                       std::span<float> products) const = 0;
  virtual void SumGroups(Context& context, const Plan& plan, ConstTensor from,
                         Tensor sums) const = 0;

  // The options of RouterProjection, on f32 results. NormalizeBackward adds to
  // `grad_x` if it is present, and turns each row of `grad_normalized` into
  // its token's part of the scale's gradient.
  virtual void Normalize(Context& context, const InputNorm& norm, ConstTensor x,
                         Tensor normalized) const = 0;
  virtual void NormalizeBackward(Context& context, const InputNorm& norm,
                                 ConstTensor x, Tensor grad_normalized,
                                 Tensor grad_x) const = 0;
  virtual void Cap(Context& context, float cap, Tensor logits) const = 0;
  virtual void CapBackward(Context& context, float cap, ConstTensor logits,
                           Tensor grad_logits) const = 0;

  // Chooses and weighs. The arrays are [T, K].
  virtual void Route(Context& context, const DeviceGate& gate,
                     std::span<int32_t> experts,
                     std::span<float> weights) const = 0;
  // Adds to `grad_logits`, and, if it is present, to `grad_scales`:
  // [T, E], each token's part of the scale's gradient.
  virtual void RouteBackward(Context& context, const DeviceGate& gate,
                             std::span<const int32_t> experts,
                             std::span<const float> grad_weights,
                             Tensor grad_logits, Tensor grad_scales) const = 0;

  // One stable counting sort. The plan's memory comes from `keep`.
  virtual Plan Sort(Context& context, const SlotRouting& routing,
                    int64_t expert_count, Arena& keep) const = 0;

  // Adds to the count of each id. Ids outside `counts` are left out. `total`
  // grows by `tokens`.
  virtual void CountLoad(Context& context, std::span<const int32_t> ids,
                         int64_t tokens, std::span<int64_t> counts,
                         int64_t* total) const = 0;

  // The next two give new values to a parameter of f32, bf16 or f16 that lives
  // on the device. `values` has all its groups' rows in turn. Only the first
  // write counts in its version: the caller answers for passes under way.
  virtual void Assign(Context& context, ConstTensor values,
                      Parameter& parameter) const = 0;
  // Until its next write, the parameter is the memory of `values`. Returns
  // false, and does nothing, unless that has the parameter's own layout.
  virtual bool Lend(ConstTensor values, Parameter& parameter) const = 0;

  // The next two are for a parameter that lives on the device, and f32 arrays
  // in its row-major shape.
  virtual void Widen(Context& context, const Parameter& parameter,
                     float* values) const = 0;
  // Also stores the new weights in `parameter`. If that is f32, it is its own
  // master, and `arrays.weights` is null.
  virtual void StepAdamW(Context& context, const AdamWStep& step,
                         const AdamWArrays& arrays,
                         Parameter& parameter) const = 0;

  // sums[i] is the sum of the squares of the i-th of equal shares of `values`.
  virtual void SumSquares(Context& context, std::span<const float> values,
                          std::span<double> sums) const = 0;

  virtual std::unique_ptr<Recorder> NewRecorder(Device& device) const = 0;
};

// Null for the host's context.
inline const DeviceKernels* KernelsOf(const Context& context) {
  return context.device() == nullptr ? nullptr : &context.device()->kernels();
}

}  // namespace moe

#endif  // MOE_DEVICE_KERNELS_H_

// The steps of a layer besides its backend's products, as one interface that
// the host and every device implement. KernelsOf(context) picks the side.
//
// Every tensor, span and plan is in that side's memory. A device queues the
// work on the context's stream, and does not wait. Results have the same bits
// on every run, and on the host for any number of threads.
//
// The methods that are not pure have a plain default, which makes one trip to
// the host.

#ifndef MOE_DEVICE_KERNELS_H_
#define MOE_DEVICE_KERNELS_H_

#include <cstdint>
#include <span>

#include "moe/base/arena.h"
#include "moe/base/context.h"
#include "moe/base/tensor.h"
#include "moe/math/adamw.h"
#include "moe/parameters/parameter.h"
#include "moe/routing/gate_math.h"
#include "moe/routing/plan.h"
#include "moe/routing/routing.h"

namespace moe {

// Of RouterProjection's input norm.
struct InputNorm {
  std::span<const float> scale;
  float epsilon;
};

class DeviceKernels {
 public:
  virtual ~DeviceKernels() = default;

  // to[r] = from[picks[r]], converted, or 0 where the pick is negative. Empty
  // picks take the rows in order.
  virtual void CopyRows(Context& context, ConstTensor from,
                        std::span<const int64_t> picks, Tensor to) const = 0;

  // By default, the stream's.
  virtual void FillWithZeros(const Context& context, Tensor tensor) const;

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
  virtual void Route(Context& context, const TopKRule& rule,
                     std::span<int32_t> experts,
                     std::span<float> weights) const;
  // As WeightsBackward of moe/routing/gate_math.h.
  virtual void RouteBackward(Context& context, const TopKRule& rule,
                             std::span<const int32_t> experts,
                             std::span<const float> grad_weights,
                             Tensor grad_logits, Tensor grad_scales) const;

  // One stable counting sort. The plan's memory comes from `keep`.
  virtual Plan Sort(Context& context, const SlotRouting& routing,
                    int64_t expert_count, Arena& keep) const;

  // Adds to the count of each id. Ids outside `counts` are left out. `total`
  // grows by `tokens`.
  virtual void CountLoad(Context& context, std::span<const int32_t> ids,
                         int64_t tokens, std::span<int64_t> counts,
                         int64_t* total) const;

  // The next two are for a parameter that lives on this side, and f32 arrays
  // in its row-major shape.
  virtual void Widen(Context& context, const Parameter& parameter,
                     float* values) const = 0;
  // Also stores the new weights in `parameter`. If that is f32, it is its own
  // master, and `arrays.weights` is null.
  virtual void StepAdamW(Context& context, const AdamWStep& step,
                         const AdamWArrays& arrays,
                         Parameter& parameter) const = 0;

  // Stores sums that add up to the sum of the squares of `values`. There is at
  // most one for each kSquaresPerSum values, rounded up.
  static constexpr int64_t kSquaresPerSum = 4096;
  virtual void SumSquares(Context& context, std::span<const float> values,
                          std::span<double> sums) const = 0;
};

// Never null.
const DeviceKernels* KernelsOf(const Context& context);

}  // namespace moe

#endif  // MOE_DEVICE_KERNELS_H_

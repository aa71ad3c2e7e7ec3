// The layer's own steps on the CPU. moe/device/kernels.h has the contracts.

#ifndef MOE_DEVICE_HOST_KERNELS_H_
#define MOE_DEVICE_HOST_KERNELS_H_

#include <cstdint>
#include <span>

#include "moe/device/kernels.h"

namespace moe {

class HostKernels final : public DeviceKernels {
 public:
  // host_rows.cc
  void CopyRows(Context& context, ConstTensor from,
                std::span<const int64_t> picks, Tensor to) const override;
  void FillWithZeros(const Context& context, Tensor tensor) const override;
  void GatherRows(Context& context, const Plan& plan, ConstTensor from,
                  Tensor to) const override;
  void SumRows(Context& context, const Plan& plan, ConstTensor from, By by,
               Tensor y) const override;
  void DotRows(Context& context, const Plan& plan, ConstTensor a, ConstTensor b,
               By by, std::span<float> products) const override;
  void SumGroups(Context& context, const Plan& plan, ConstTensor from,
                 Tensor sums) const override;

  // host_routing.cc
  void Normalize(Context& context, const InputNorm& norm, ConstTensor x,
                 Tensor normalized) const override;
  void NormalizeBackward(Context& context, const InputNorm& norm, ConstTensor x,
                         Tensor grad_normalized, Tensor grad_x) const override;
  void Cap(Context& context, float cap, Tensor logits) const override;
  void CapBackward(Context& context, float cap, ConstTensor logits,
                   Tensor grad_logits) const override;
  void Route(Context& context, const TopKRule& rule, std::span<int32_t> experts,
             std::span<float> weights) const override;
  void RouteBackward(Context& context, const TopKRule& rule,
                     std::span<const int32_t> experts,
                     std::span<const float> grad_weights, Tensor grad_logits,
                     Tensor grad_scales) const override;
  Plan Sort(Context& context, const SlotRouting& routing, int64_t expert_count,
            Arena& keep) const override;
  void CountLoad(Context& context, std::span<const int32_t> ids, int64_t tokens,
                 std::span<int64_t> counts, int64_t* total) const override;

  // host_training.cc
  void Widen(Context& context, const Parameter& parameter,
             float* values) const override;
  void StepAdamW(Context& context, const AdamWStep& step,
                 const AdamWArrays& arrays,
                 Parameter& parameter) const override;
  void SumSquares(Context& context, std::span<const float> values,
                  std::span<double> sums) const override;
};

}  // namespace moe

#endif  // MOE_DEVICE_HOST_KERNELS_H_

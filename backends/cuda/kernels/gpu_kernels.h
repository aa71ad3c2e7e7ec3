// The layer's own steps on a GPU. moe/device/kernels.h has the contracts.

#ifndef BACKENDS_CUDA_KERNELS_GPU_KERNELS_H_
#define BACKENDS_CUDA_KERNELS_GPU_KERNELS_H_

#include <cstdint>
#include <span>

#include "moe/device/kernels.h"

namespace moe::cuda {

class GpuKernels final : public DeviceKernels {
 public:
  // For more, shared memory is too small, and the defaults take over.
  static constexpr int64_t kMostExperts = 2048;

  // rows.cu.cc
  void CopyRows(Context& context, ConstTensor from,
                std::span<const int64_t> picks, Tensor to) const override;
  void GatherRows(Context& context, const Plan& plan, ConstTensor from,
                  Tensor to) const override;
  void SumRows(Context& context, const Plan& plan, ConstTensor from, By by,
               Tensor y) const override;
  void DotRows(Context& context, const Plan& plan, ConstTensor a, ConstTensor b,
               By by, std::span<float> products) const override;
  void SumGroups(Context& context, const Plan& plan, ConstTensor from,
                 Tensor sums) const override;

  // projection_options.cu.cc
  void Normalize(Context& context, const InputNorm& norm, ConstTensor x,
                 Tensor normalized) const override;
  void NormalizeBackward(Context& context, const InputNorm& norm, ConstTensor x,
                         Tensor grad_normalized, Tensor grad_x) const override;
  void Cap(Context& context, float cap, Tensor logits) const override;
  void CapBackward(Context& context, float cap, ConstTensor logits,
                   Tensor grad_logits) const override;

  // gate.cu.cc
  void Route(Context& context, const TopKRule& rule, std::span<int32_t> experts,
             std::span<float> weights) const override;
  void RouteBackward(Context& context, const TopKRule& rule,
                     std::span<const int32_t> experts,
                     std::span<const float> grad_weights, Tensor grad_logits,
                     Tensor grad_scales) const override;

  // sort.cu.cc
  Plan Sort(Context& context, const SlotRouting& routing, int64_t expert_count,
            Arena& keep) const override;

  // load.cu.cc
  void CountLoad(Context& context, std::span<const int32_t> ids, int64_t tokens,
                 std::span<int64_t> counts, int64_t* total) const override;

  // adamw.cu.cc
  void Widen(Context& context, const Parameter& parameter,
             float* values) const override;
  void StepAdamW(Context& context, const AdamWStep& step,
                 const AdamWArrays& arrays,
                 Parameter& parameter) const override;
  void SumSquares(Context& context, std::span<const float> values,
                  std::span<double> sums) const override;
};

// `tensor` with that type and that many columns, aligned and padded with zeros.
// A copy, if it takes one, is in scratch memory.
ConstTensor Fitted(Context& context, ConstTensor tensor, DType type,
                   int64_t cols);

}  // namespace moe::cuda

#endif  // BACKENDS_CUDA_KERNELS_GPU_KERNELS_H_

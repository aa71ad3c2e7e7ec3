// The parts of Gate for a routing that never leaves its device.

#include <cstdint>
#include <span>

#include "moe/device/kernels.h"
#include "moe/device/transfer.h"
#include "moe/layer/gate.h"

namespace moe {
namespace {

std::span<const float> ValuesOrNone(const HostParameter* parameter,
                                    const Context& context) {
  return parameter == nullptr ? std::span<const float>()
                              : parameter->values(context);
}

// The number of experts that each token has, or 0 if they differ.
int64_t CommonWidth(const Routing& routing) {
  const int64_t width = routing.tokens() == 0 ? 0 : routing.offsets[1];
  for (int64_t t = 0; t <= routing.tokens() && width > 0; ++t) {
    if (routing.offsets[t] != t * width) return 0;
  }
  return width;
}

}  // namespace

bool Gate::StaysOnDevice(const Context& context, const Batch& batch) const {
  return context.device() != nullptr && selecting_ == nullptr &&
         !capacity_.limits() &&
         (batch.replay == nullptr || CommonWidth(*batch.replay) > 0) &&
         extra_projection_.weight == nullptr &&
         experts_ <= DeviceKernels::kMostExperts;
}

DeviceGate Gate::DescribeFor(const Context& context, const Batch& batch,
                             ConstTensor logits) const {
  return {.gating = gating(),
          .top_k = batch.replay == nullptr ? TopKOf(batch)
                                           : CommonWidth(*batch.replay),
          .logits = logits,
          .selection_bias = ValuesOrNone(selection_bias_, context),
          .expert_scale = ValuesOrNone(expert_scale_, context),
          .replays = batch.replay != nullptr,
          .weight_type = batch.x.type};
}

SlotRouting Gate::DecideOnDevice(Context& context, const Batch& batch,
                                 ConstTensor logits, Arena& keep) const {
  const DeviceGate gate = DescribeFor(context, batch, logits);
  const auto experts = keep.Allocate<int32_t>(logits.rows * gate.top_k);
  const auto weights = keep.Allocate<float>(logits.rows * gate.top_k);
  if (gate.replays)
    context.stream()->Copy(batch.replay->experts.data(), experts.data(),
                           experts.size_bytes());
  KernelsOf(context)->Route(context, gate, experts, weights);
  return {gate.top_k, experts, weights};
}

LogitGradients Gate::DecideBackwardOnDevice(Context& context,
                                            const Batch& batch,
                                            const GateRecord& record,
                                            std::span<const float> grad_weights,
                                            ConstTensor extra_grad_logits,
                                            Gradients& gradients) const {
  const DeviceKernels& kernels = *KernelsOf(context);
  const int64_t tokens = batch.x.rows;
  const Tensor grad_logits = ScratchZeros(context, tokens, experts_);
  if (extra_grad_logits.present()) {
    CopyTensor(context, extra_grad_logits, grad_logits);
  }
  const bool scales = gradients.Tracks(expert_scale_);
  const Tensor grad_scales =
      ScratchZeros(context, tokens, scales ? experts_ : 0);
  kernels.RouteBackward(context, DescribeFor(context, batch, record.projected),
                        record.slots.experts, grad_weights, grad_logits,
                        grad_scales);
  if (scales) {
    kernels.SumGroups(
        context, Plan::Dense(tokens, context.scratch()), grad_scales,
        {gradients.Of(*expert_scale_, context).data(), 1, experts_});
  }
  return {grad_logits};
}

}  // namespace moe

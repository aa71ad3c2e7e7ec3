// The backward pass of a RouterStage.

#include <algorithm>
#include <cstdint>
#include <span>
#include <utility>

#include "moe/base/status.h"
#include "moe/device/kernels.h"
#include "moe/device/rows.h"
#include "moe/device/transfer.h"
#include "moe/layer/router_stage.h"
#include "moe/routing/gate_math.h"
#include "moe/simd/rows.h"

namespace moe {
namespace {

// The gradient of the choices' weights, which is zero for a dropped one.
std::span<const float> Undrop(const RouterRecord& record,
                              std::span<const float> grad_weights,
                              Arena& arena) {
  const int64_t choices = record.choices.assignments();
  if (std::ssize(grad_weights) == choices) return grad_weights;
  const std::span<float> all = arena.Allocate<float>(choices);
  std::ranges::fill(all, 0.0F);
  for (size_t i = 0; i < grad_weights.size(); ++i) {
    all[record.origins[i]] = grad_weights[i];
  }
  return all;
}

}  // namespace

// One array holds all the gradients, so that one call can scale them.
struct RouterStage::GradientMemory {
  std::span<float> all;
  RouterGradients grad;
};

bool RouterStage::HasTrackedParameter(const Gradients& gradients) const {
  const auto projects = [&](const RouterProjection& projection) {
    return projection.HasTrackedParameter(gradients);
  };
  const auto tracks = [&](const Parameter* own) {
    return gradients.Tracks(own);
  };
  return std::ranges::any_of(projections_, projects) ||
         std::ranges::any_of(own_parameters_, tracks) || tracks(expert_scale_);
}

absl::Status RouterStage::Backward(Context& context, const Batch& batch,
                                   const RouterRecord& record,
                                   const RouterBackward& flow,
                                   Gradients& gradients) const {
  const Arena::Scope scope(context.scratch());
  if (!record.has_slots())
    return BackwardOnHost(context, batch, record, flow, gradients);
  const int64_t tokens = batch.x.rows;
  const Tensor grad_logits = ScratchZeros(context, tokens, experts_);
  if (flow.grad_logits.present())
    CopyTensor(context, flow.grad_logits, grad_logits);
  const Tensor grad_scales = ScratchZeros(
      context, tokens, gradients.Tracks(expert_scale_) ? experts_ : 0);
  KernelsOf(context)->RouteBackward(
      context, RuleFor(context, batch, record.projected), record.slots.experts,
      flow.grad_weights, grad_logits, grad_scales);
  AddScaleGradient(context, grad_scales, gradients);
  return ProjectBackward(
      context, batch, record,
      {.logits = grad_logits, .projections = {&grad_logits, 1}}, flow,
      gradients);
}

RouterStage::GradientMemory RouterStage::NewGradients(Context& context,
                                                      int64_t tokens) const {
  int64_t columns = experts_ + (traits().reads_input ? d_model_ : 0);
  for (int i = 0; i < std::ssize(projections_); ++i)
    columns += i == logits_index_ ? 0 : projections_[i].outputs();
  int64_t size = tokens * columns;
  for (const Parameter* own : own_parameters_) size += own->spec().size();

  Arena& arena = context.scratch();
  GradientMemory memory{arena.Allocate<float>(size)};
  std::ranges::fill(memory.all, 0.0F);
  float* next = memory.all.data();
  const auto take = [&](int64_t rows, int64_t cols) {
    return Tensor(std::exchange(next, next + rows * cols), rows, cols);
  };
  RouterGradients& grad = memory.grad;
  grad.logits = take(tokens, experts_);
  if (traits().reads_input) grad.x = take(tokens, d_model_);
  const auto projections = arena.Allocate<Tensor>(std::ssize(projections_));
  for (int i = 0; i < std::ssize(projections); ++i) {
    projections[i] = i == logits_index_
                         ? grad.logits
                         : take(tokens, projections_[i].outputs());
  }
  grad.projections = projections;
  if (extra_index_ != kNone) grad.extra_logits = projections[extra_index_];
  grad.parameters =
      arena.Allocate<RouterGradients::OfParameter>(std::ssize(own_parameters_));
  for (size_t i = 0; i < own_parameters_.size(); ++i) {
    const int64_t count = own_parameters_[i]->spec().size();
    grad.parameters[i] = {own_parameters_[i],
                          std::span(take(1, count).Row(0), count), false};
  }
  return memory;
}

absl::Status RouterStage::BackwardOnHost(Context& context, const Batch& batch,
                                         const RouterRecord& record,
                                         const RouterBackward& flow,
                                         Gradients& gradients) const {
  Context& host = context.host();
  const int64_t tokens = batch.x.rows;
  const auto [all, grad] = NewGradients(host, tokens);
  if (flow.grad_logits.present())
    CopyTensor(context, flow.grad_logits, grad.logits);
  if (HasLoss(batch)) {
    const GradientMemory of_loss = NewGradients(host, tokens);
    MOE_RETURN_IF_ERROR(Loss(host, batch, record, &of_loss.grad).status());
    AddScaled(flow.loss_weight, DType::kF32, of_loss.all.data(), all);
    for (size_t i = 0; i < grad.parameters.size(); ++i)
      grad.parameters[i].asked_for = of_loss.grad.parameters[i].asked_for;
  }
  const Tensor grad_scales = ScratchZeros(
      host, tokens, gradients.Tracks(expert_scale_) ? experts_ : 0);
  DecideBackward(host, batch, record,
                 Download(context, flow.grad_weights, host.scratch()), grad,
                 grad_scales);
  if (scorer_ != nullptr && !record.logits_were_given && tokens > 0)
    scorer_->LogitsBackward(host, InputFor(batch, record, host.scratch()),
                            grad);
  const bool expected = batch.mode == Mode::kTraining &&
                        record.choices.assignments() > 0 &&
                        !(scorer_ != nullptr && record.logits_were_given);
  MOE_RETURN_IF_ERROR(AddOwnGradients(grad, expected, gradients));
  AddScaleGradient(host, grad_scales, gradients);
  return ProjectBackward(context, batch, record, grad, flow, gradients);
}

void RouterStage::DecideBackward(Context& context, const Batch& batch,
                                 const RouterRecord& record,
                                 std::span<const float> grad_weights,
                                 const RouterGradients& grad,
                                 Tensor grad_scales) const {
  Arena& arena = context.scratch();
  const Routing& choices = record.choices;
  const TopKRule rule = RuleFor(context, batch, record.logits);
  grad_weights = Undrop(record, grad_weights, arena);
  if (weighing_ == nullptr || choices.tokens() == 0) {
    return WeightsBackward(context, rule, choices, grad_weights, grad.logits,
                           grad_scales);
  }
  const auto shares = arena.Allocate<float>(choices.assignments());
  const auto grad_shares = arena.Allocate<float>(choices.assignments());
  if (grad_scales.present())
    weighing_->Weigh(context, InputFor(batch, record, arena), choices, shares);
  for (int64_t token = 0; token < choices.tokens(); ++token) {
    ScaleSharesBackward(rule, choices, token, shares, grad_weights, grad_shares,
                        grad_scales);
  }
  weighing_->WeighBackward(context, InputFor(batch, record, arena), choices,
                           grad_shares, grad);
}

absl::Status RouterStage::AddOwnGradients(const RouterGradients& grad,
                                          bool expected,
                                          Gradients& gradients) const {
  for (const auto& [parameter, values, asked_for] : grad.parameters) {
    if (!gradients.Tracks(parameter)) continue;
    if (expected && !asked_for) {
      return Invalid("the router \"", router_name_,
                     "\" computes no gradient for ", parameter->spec().name,
                     ", which would never train: add it to "
                     "RouterGradients::Of, or freeze it");
    }
    AddScaled(1, DType::kF32, values.data(), gradients.Of(*parameter));
  }
  return absl::OkStatus();
}

void RouterStage::AddScaleGradient(Context& context, ConstTensor grad_scales,
                                   Gradients& gradients) const {
  if (!grad_scales.present()) return;
  SumGroups(context, Plan::Dense(grad_scales.rows, context.scratch()),
            grad_scales,
            {gradients.Of(*expert_scale_, context).data(), 1, experts_});
}

absl::Status RouterStage::ProjectBackward(Context& context, const Batch& batch,
                                          const RouterRecord& record,
                                          const RouterGradients& grad,
                                          const RouterBackward& flow,
                                          Gradients& gradients) const {
  if (flow.grad_given_logits.present())
    CopyTensor(context, grad.logits, flow.grad_given_logits);
  if (grad.x.present() && flow.grad_x.present()) {
    // On the host, since the sum so far may be on a device, and in bf16.
    const Tensor sum = context.host().scratch().AllocateTensor(
        DType::kF32, grad.x.rows, grad.x.cols);
    CopyTensor(context, flow.grad_x, sum);
    for (int64_t t = 0; t < sum.rows; ++t)
      AddScaled(1, DType::kF32, grad.x.Row(t), RowOf(sum, t));
    CopyTensor(context, sum, flow.grad_x);
  }
  for (int i = static_cast<int>(projections_.size()) - 1; i >= 0; --i) {
    if (record.logits_were_given && i == logits_index_) continue;
    MOE_RETURN_IF_ERROR(projections_[i].Backward(
        context, batch.x, record.products[i],
        Upload(context, grad.projections[i]), flow.grad_x, gradients));
  }
  return absl::OkStatus();
}

}  // namespace moe

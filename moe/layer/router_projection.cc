#include "moe/layer/router_projection.h"

#include <cmath>
#include <cstdint>
#include <span>

#include "moe/base/status.h"
#include "moe/device/kernels.h"
#include "moe/device/transfer.h"
#include "moe/routing/gate_formulas.h"
#include "moe/simd/rows.h"

namespace moe {

RouterProjection::RouterProjection(const GateSetup& setup, int64_t outputs)
    : backend_(setup.backend) {
  Options& options = setup.options;
  const float root = std::sqrt(static_cast<float>(setup.d_model));
  linear_.weight = setup.parameters.Add(
      backend_.NewMatrix({.name = setup.prefix + ".weight",
                          .shape = {outputs, setup.d_model},
                          .initial_deviation = 1 / root}));
  if (options.Bool("linear_bias", false, "add a learned bias to the logits")) {
    linear_.bias = setup.parameters.AddHost(
        {.name = setup.prefix + ".linear_bias", .shape = {outputs}});
  }
  cap_ = options.Float("logit_cap", 0, "c in c * tanh(logit / c); 0 for none",
                       {.min = 0});
  if (options.Bool("input_norm", false,
                   "route on rmsnorm(x) * learned scale / sqrt(d_model)")) {
    input_scale_ =
        setup.parameters.AddHost({.name = setup.prefix + ".input_scale",
                                  .shape = {setup.d_model},
                                  .initial_mean = root});
  }
  norm_epsilon_ = options.Float("input_norm_epsilon", 1e-6,
                                "added to the mean square", {.min = 0});
}

absl::Status RouterProjection::Forward(Context& context, ConstTensor x,
                                       Tensor logits) const {
  const Arena::Scope scope(context.scratch());
  const Plan dense = Plan::Dense(x.rows, context.scratch());
  MOE_RETURN_IF_ERROR(backend_.Project(context, dense, Normalize(context, x),
                                       linear_, {}, logits, {}));
  if (cap_ != 0) Cap(context, logits);
  return absl::OkStatus();
}

void RouterProjection::Cap(Context& context, Tensor logits) const {
  if (const DeviceKernels* device = KernelsOf(context))
    return device->Cap(context, cap_, logits);
  context.ForRanges(
      logits.rows, 16 * logits.cols,
      [&](int64_t begin, int64_t end, int /*worker*/) {
        for (int64_t token = begin; token < end; ++token) {
          for (float& z : std::span(logits.Row(token), logits.cols))
            z = gate_formulas::Cap(z, cap_);
        }
      });
}

void RouterProjection::CapBackward(Context& context, ConstTensor logits,
                                   Tensor grad_logits) const {
  if (const DeviceKernels* device = KernelsOf(context))
    return device->CapBackward(context, cap_, logits, grad_logits);
  for (int64_t token = 0; token < logits.rows; ++token) {
    for (int64_t e = 0; e < logits.cols; ++e) {
      grad_logits.Row(token)[e] *=
          gate_formulas::CapSlope(logits.Row(token)[e], cap_);
    }
  }
}

absl::Status RouterProjection::Backward(Context& context, ConstTensor x,
                                        ConstTensor logits, Tensor grad_logits,
                                        Tensor grad_x,
                                        Gradients& gradients) const {
  if (cap_ != 0) CapBackward(context, logits, grad_logits);
  const Arena::Scope scope(context.scratch());
  const Plan dense = Plan::Dense(x.rows, context.scratch());
  if (input_scale_ == nullptr) {
    return backend_.ProjectBackward(context, dense, x, linear_, grad_logits,
                                    grad_x, gradients);
  }
  const Tensor grad_normalized = ScratchZeros(context, x.rows, x.cols);
  MOE_RETURN_IF_ERROR(
      backend_.ProjectBackward(context, dense, Normalize(context, x), linear_,
                               grad_logits, grad_normalized, gradients));
  NormalizeBackward(context, x, grad_normalized, grad_x, gradients);
  return absl::OkStatus();
}

bool RouterProjection::HasTrackedParameter(const Gradients& gradients) const {
  return gradients.Tracks(linear_.weight) || gradients.Tracks(linear_.bias) ||
         gradients.Tracks(input_scale_);
}

float RouterProjection::LoadUnitRow(ConstTensor x, int64_t token,
                                    std::span<float> row) const {
  ConvertRow(x.type, x.At(token), DType::kF32, row.data(), x.cols);
  const float squares = Dot(DType::kF32, row.data(), row);
  const float factor =
      gate_formulas::NormFactor(squares, x.cols, norm_epsilon_);
  for (float& value : row) value *= factor;
  return factor;
}

ConstTensor RouterProjection::Normalize(Context& context, ConstTensor x) const {
  if (input_scale_ == nullptr) return x;
  const Tensor normalized =
      context.scratch().AllocateTensor(DType::kF32, x.rows, x.cols);
  const std::span<const float> scale = input_scale_->values(context);
  if (const DeviceKernels* device = KernelsOf(context)) {
    device->Normalize(context, {scale, norm_epsilon_}, x, normalized);
    return normalized;
  }
  context.ForRanges(
      x.rows, x.cols, [&](int64_t begin, int64_t end, int /*worker*/) {
        for (int64_t token = begin; token < end; ++token) {
          const std::span<float> row(normalized.Row(token), x.cols);
          LoadUnitRow(x, token, row);
          for (int64_t i = 0; i < x.cols; ++i) row[i] *= scale[i];
        }
      });
  return normalized;
}

// On one thread, which keeps the scale's sum over tokens in order.
void RouterProjection::NormalizeBackward(Context& context, ConstTensor x,
                                         Tensor grad_normalized, Tensor grad_x,
                                         Gradients& gradients) const {
  const std::span<const float> scale = input_scale_->values(context);
  const std::span<float> grad_scale = gradients.Of(*input_scale_, context);
  if (const DeviceKernels* device = KernelsOf(context)) {
    device->NormalizeBackward(context, {scale, norm_epsilon_}, x,
                              grad_normalized, grad_x);
    if (grad_scale.empty()) return;
    return device->SumGroups(context, Plan::Dense(x.rows, context.scratch()),
                             grad_normalized, {grad_scale.data(), 1, x.cols});
  }
  const std::span<float> unit = context.scratch().Allocate<float>(x.cols);
  const std::span<float> grad_unit = context.scratch().Allocate<float>(x.cols);
  for (int64_t token = 0; token < x.rows; ++token) {
    const float factor = LoadUnitRow(x, token, unit);
    const float* grad = grad_normalized.Row(token);
    for (size_t i = 0; i < grad_scale.size(); ++i)
      grad_scale[i] += grad[i] * unit[i];
    if (!grad_x.present()) continue;
    for (int64_t i = 0; i < x.cols; ++i) grad_unit[i] = grad[i] * scale[i];
    AddScaled(-Dot(DType::kF32, unit.data(), grad_unit), DType::kF32,
              unit.data(), grad_unit);
    AddScaled(factor, DType::kF32, grad_unit.data(),
              std::span(grad_x.Row(token), x.cols));
  }
}

}  // namespace moe

#include <cstdint>
#include <span>

#include "moe/device/host_kernels.h"
#include "moe/routing/gate_formulas.h"
#include "moe/routing/gate_math.h"
#include "moe/simd/rows.h"

namespace moe {
namespace {

constexpr int64_t kTanhCost = 16;  // In elements touched.

// Calls body(token, worker) for each row of `tensor`.
template <typename Body>
void ForEachToken(const Context& context, ConstTensor tensor,
                  int64_t cost_per_column, const Body& body) {
  context.ForRanges(tensor.rows, cost_per_column * tensor.cols,
                    [&](int64_t begin, int64_t end, int worker) {
                      for (int64_t token = begin; token < end; ++token)
                        body(token, worker);
                    });
}

// Stores a token of `x` as f32, divided by its root; returns 1 / root.
float LoadUnitRow(ConstTensor x, int64_t token, float epsilon,
                  std::span<float> row) {
  ConvertRow(x.type, x.At(token), DType::kF32, row.data(), x.cols);
  const float factor = gate_formulas::NormFactor(
      Dot(DType::kF32, row.data(), row), x.cols, epsilon);
  for (float& value : row) value *= factor;
  return factor;
}

}  // namespace

void HostKernels::Normalize(Context& context, const InputNorm& norm,
                            ConstTensor x, Tensor normalized) const {
  ForEachToken(context, x, 1, [&](int64_t token, int /*worker*/) {
    const std::span<float> row(normalized.Row(token), x.cols);
    LoadUnitRow(x, token, norm.epsilon, row);
    for (int64_t i = 0; i < x.cols; ++i) row[i] *= norm.scale[i];
  });
}

void HostKernels::NormalizeBackward(Context& context, const InputNorm& norm,
                                    ConstTensor x, Tensor grad_normalized,
                                    Tensor grad_x) const {
  const Arena::Scope scope(context.scratch());
  const PerWorker<float> units(context, x.cols);
  const PerWorker<float> grad_units(context, x.cols);
  ForEachToken(context, x, 4, [&](int64_t token, int worker) {
    const std::span<float> unit = units[worker];
    const std::span<float> grad_unit = grad_units[worker];
    const float factor = LoadUnitRow(x, token, norm.epsilon, unit);
    float* grad = grad_normalized.Row(token);
    for (int64_t i = 0; i < x.cols; ++i) {
      grad_unit[i] = grad[i] * norm.scale[i];
      grad[i] *= unit[i];
    }
    if (!grad_x.present()) return;
    AddScaled(-Dot(DType::kF32, unit.data(), grad_unit), DType::kF32,
              unit.data(), grad_unit);
    AddScaled(factor, DType::kF32, grad_unit.data(),
              std::span(grad_x.Row(token), x.cols));
  });
}

void HostKernels::Cap(Context& context, float cap, Tensor logits) const {
  ForEachToken(context, logits, kTanhCost, [&](int64_t token, int /*worker*/) {
    for (float& z : std::span(logits.Row(token), logits.cols))
      z = gate_formulas::Cap(z, cap);
  });
}

void HostKernels::CapBackward(Context& context, float cap, ConstTensor logits,
                              Tensor grad_logits) const {
  ForEachToken(context, logits, 1, [&](int64_t token, int /*worker*/) {
    for (int64_t e = 0; e < logits.cols; ++e) {
      grad_logits.Row(token)[e] *=
          gate_formulas::CapSlope(logits.Row(token)[e], cap);
    }
  });
}

void HostKernels::Route(Context& context, const TopKRule& rule,
                        std::span<int32_t> experts,
                        std::span<float> weights) const {
  const Arena::Scope scope(context.scratch());
  ChooseAndWeigh(context, rule,
                 EvenOffsets(rule.logits.rows, rule.top_k, context.scratch()),
                 experts, weights);
}

void HostKernels::RouteBackward(Context& context, const TopKRule& rule,
                                std::span<const int32_t> experts,
                                std::span<const float> grad_weights,
                                Tensor grad_logits, Tensor grad_scales) const {
  const Arena::Scope scope(context.scratch());
  WeightsBackward(
      context, rule,
      {EvenOffsets(rule.logits.rows, rule.top_k, context.scratch()), experts},
      grad_weights, grad_logits, grad_scales);
}

Plan HostKernels::Sort(Context& context, const SlotRouting& routing,
                       int64_t expert_count, Arena& keep) const {
  return Plan::FromSlots(context, routing, expert_count, keep);
}

void HostKernels::CountLoad(Context& /*context*/, std::span<const int32_t> ids,
                            int64_t tokens, std::span<int64_t> counts,
                            int64_t* total) const {
  for (const int32_t id : ids) {
    if (SlotRouting::IsUsed(id, std::ssize(counts))) ++counts[id];
  }
  *total += tokens;
}

}  // namespace moe

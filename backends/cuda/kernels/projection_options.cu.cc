// The input norm and the logit cap of a router's projection.

#include <cstdint>

#include "backends/cuda/kernels/gpu_kernels.h"
#include "backends/cuda/kernels/launch.h"
#include "moe/routing/gate_formulas.h"

namespace moe::cuda {
namespace {

// For a whole warp.
__device__ float NormFactorOf(const Rows& x, int64_t token, float epsilon) {
  float squares = 0;
  ForLanesVectors(x.cols(), [&](int col) {
    const Vector values = x.Load(token, col);
    squares += values.Dot(values);
  });
  return gate_formulas::NormFactor(WarpSum(squares), x.cols(), epsilon);
}

Rows ScaleOf(const InputNorm& norm) {
  return Rows({norm.scale.data(), 1, std::ssize(norm.scale)});
}

}  // namespace

void GpuKernels::Normalize(Context& context, const InputNorm& norm,
                           ConstTensor x, Tensor normalized) const {
  const Rows input(x);
  const Rows output(normalized);
  const Rows scale = ScaleOf(norm);
  const float epsilon = norm.epsilon;
  ForEachRow(context, x.rows, [=] __device__(int64_t token) {
    const float factor = NormFactorOf(input, token, epsilon);
    ForLanesVectors(input.cols(), [&](int col) {
      output.Store(token, col,
                   input.Load(token, col) * factor * scale.Load(0, col));
    });
  });
}

void GpuKernels::NormalizeBackward(Context& context, const InputNorm& norm,
                                   ConstTensor x, Tensor grad_normalized,
                                   Tensor grad_x) const {
  const Rows input(x);
  const Rows grad(grad_normalized);
  const Rows grad_input(grad_x);
  const Rows scale = ScaleOf(norm);
  const float epsilon = norm.epsilon;
  ForEachRow(context, x.rows, [=] __device__(int64_t token) {
    const float factor = NormFactorOf(input, token, epsilon);
    float along = 0;  // The part of the gradient that the norm undoes.
    ForLanesVectors(input.cols(), [&](int col) {
      along += (input.Load(token, col) * factor)
                   .Dot(grad.Load(token, col) * scale.Load(0, col));
    });
    along = WarpSum(along);
    ForLanesVectors(input.cols(), [&](int col) {
      const Vector unit = input.Load(token, col) * factor;
      const Vector grad_output = grad.Load(token, col);
      grad.Store(token, col, grad_output * unit);
      if (!grad_input.present()) return;
      Vector grad_unit = grad_output * scale.Load(0, col);
      grad_unit.AddScaled(-along, unit);
      Vector sum = grad_input.Load(token, col);
      sum.AddScaled(factor, grad_unit);
      grad_input.Store(token, col, sum);
    });
  });
}

void GpuKernels::Cap(Context& context, float cap, Tensor logits) const {
  const Rows rows(logits);
  ForEachVector(context, logits.rows, logits.cols,
                [=] __device__(int64_t token, int col) {
                  Vector z = rows.Load(token, col);
                  MOE_UNROLL
                  for (float& logit : z.values)
                    logit = gate_formulas::Cap(logit, cap);
                  rows.Store(token, col, z);
                });
}

void GpuKernels::CapBackward(Context& context, float cap, ConstTensor logits,
                             Tensor grad_logits) const {
  const Rows capped(logits);
  const Rows grad(grad_logits);
  ForEachVector(context, logits.rows, logits.cols,
                [=] __device__(int64_t token, int col) {
                  Vector slopes = capped.Load(token, col);
                  MOE_UNROLL
                  for (float& slope : slopes.values)
                    slope = gate_formulas::CapSlope(slope, cap);
                  grad.Store(token, col, grad.Load(token, col) * slopes);
                });
}

}  // namespace moe::cuda

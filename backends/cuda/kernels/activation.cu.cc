#include "backends/cuda/kernels/activation.h"

#include <cstdint>

#include "backends/cuda/kernels/launch.h"
#include "backends/cuda/kernels/plan_view.h"
#include "moe/math/scalar.h"

namespace moe::cuda {
namespace {

// A pre-activation, or something of its shape. A plain one has only gates.
struct Halves {
  Halves(ConstTensor tensor, bool gated)
      : gate(Columns(tensor, 0, gated ? tensor.cols / 2 : tensor.cols)),
        up(gated ? Columns(tensor, tensor.cols / 2, tensor.cols / 2)
                 : ConstTensor()) {}

  Rows gate;
  Rows up;
};

// Returns the activation, and its derivatives.
__device__ Vector Activate(const Activation& activation, bool gated,
                           const Vector& gate, const Vector& up,
                           Vector& by_gate, Vector& by_up) {
  Vector value;
  MOE_UNROLL
  for (int i = 0; i < kVector; ++i) {
    value[i] = gated ? scalar::ActivateGated(activation, gate[i], up[i],
                                             by_gate[i], by_up[i])
                     : scalar::Activate(activation, gate[i], by_gate[i]);
  }
  return value;
}

// This lane's part.
__device__ float DotWithBias(const Rows& rows, int64_t row, const Rows& bias,
                             int group) {
  float sum = 0;
  ForLanesVectors(bias.cols(), [&](int col) {
    sum += rows.Load(row, col).Dot(bias.Load(group, col));
  });
  return sum;
}

}  // namespace

void ApplyEpilogue(Context& context, const Plan& plan, ConstTensor product,
                   const Epilogue& epilogue) {
  const Activation activation = epilogue.activation;
  const bool gated = epilogue.gated;
  const bool changes = epilogue.bias.present() || epilogue.addend.present();
  const bool keeps =
      epilogue.pre.present() && (changes || epilogue.pre.data != product.data);
  if (activation.function == Activation::Function::kIdentity && !gated &&
      !changes && !keeps && epilogue.hidden.data == product.data) {
    return;
  }
  const PlanView view(plan);
  const Halves z(product, gated);
  const Halves bias(epilogue.bias, gated);
  const Halves addend(epilogue.addend, gated);
  const Halves pre(keeps ? epilogue.pre : Tensor(), gated);
  const Rows hidden(epilogue.hidden);
  ForEachVector(context, plan.rows(), epilogue.hidden.cols,
                [=] __device__(int64_t row, int col) {
                  if (!view.IsUsed(row)) return;
                  const Rows::Raw raw_gate = z.gate.Fetch(row, col);
                  Vector up = gated ? z.up.Load(row, col) : Vector();
                  Vector gate = z.gate.Widen(raw_gate);
                  if (bias.gate.present()) {
                    const int group = view.GroupOf(row);
                    gate.AddScaled(1, bias.gate.Load(group, col));
                    if (gated) up.AddScaled(1, bias.up.Load(group, col));
                  }
                  if (addend.gate.present()) {
                    gate.AddScaled(1, addend.gate.Load(row, col));
                    if (gated) up.AddScaled(1, addend.up.Load(row, col));
                  }
                  if (pre.gate.present()) pre.gate.Store(row, col, gate);
                  if (pre.up.present()) pre.up.Store(row, col, up);
                  Vector unused;
                  hidden.Store(
                      row, col,
                      Activate(activation, gated, gate, up, unused, unused));
                });
}

void ActivateBackward(Context& context, const Plan& plan,
                      const ActivationGradient& gradient) {
  const PlanView view(plan);
  const Activation activation = gradient.activation;
  const bool gated = gradient.gated;
  const Halves pre(gradient.pre, gated);
  const Halves grad_pre(gradient.grad_pre, gated);
  const Rows grad_rows(gradient.grad_rows);
  const Rows grad_hidden(gradient.grad_hidden);
  const Rows bias(gradient.bias);
  const Rows weighted_hidden(gradient.weighted_hidden);
  float* grad_weights = DataOrNull(gradient.grad_weights);
  ForEachRow(context, plan.rows(), [=] __device__(int64_t row) {
    if (!view.IsUsed(row)) return;
    const float weight = view.Weight(row);
    float grad_weight = 0;
    ForLanesVectors(pre.gate.cols(), [&](int col) {
      const Rows::Raw raw_grad = grad_hidden.Fetch(row, col);
      const Rows::Raw raw_gate = pre.gate.Fetch(row, col);
      const Vector up = gated ? pre.up.Load(row, col) : Vector();
      const Vector grad = grad_hidden.Widen(raw_grad);
      Vector by_gate;
      Vector by_up;
      const Vector hidden = Activate(
          activation, gated, pre.gate.Widen(raw_gate), up, by_gate, by_up);
      grad_weight += grad.Dot(hidden);
      grad_pre.gate.Store(row, col, by_gate * (grad * weight));
      if (gated) grad_pre.up.Store(row, col, by_up * (grad * weight));
      if (weighted_hidden.present())
        weighted_hidden.Store(row, col, hidden * weight);
    });
    if (grad_weights == nullptr) return;
    if (bias.present())
      grad_weight += DotWithBias(grad_rows, row, bias, view.GroupOf(row));
    grad_weight = WarpSum(grad_weight);
    if (Lane() == 0) grad_weights[row] = grad_weight;
  });
}

}  // namespace moe::cuda

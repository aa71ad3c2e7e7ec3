#include "backends/cuda/kernels/activation.h"

#include <cstdint>

#include "backends/cuda/kernels/activators.h"
#include "backends/cuda/kernels/launch.h"
#include "backends/cuda/kernels/plan_view.h"

namespace moe::cuda {

void ApplyEpilogue(Context& context, const Plan& plan, ConstTensor product,
                   Epilogue epilogue) {
  if (!epilogue.adds() && epilogue.pre.data == product.data) epilogue.pre = {};
  if (epilogue.only_stores() && epilogue.hidden.data == product.data) return;
  const PlanView view(plan);
  const Halves<Rows> z(product, epilogue.gated);
  const Activator<Rows> activator(epilogue);
  ForEachVector(
      context, plan.rows(), epilogue.hidden.cols,
      [=] __device__(int64_t row, int col) {
        if (!view.IsUsed(row)) return;
        const Rows::Raw gate = z.gate.Fetch(row, col);
        const Vector up = z.up.present() ? z.up.Load(row, col) : Vector();
        activator.Apply(activator.needs_group() ? view.GroupOf(row) : 0, row,
                        col, z.gate.Widen(gate), up);
      });
}

void ActivateBackward(Context& context, const Plan& plan,
                      ConstTensor grad_hidden,
                      const ActivationGradient& gradient) {
  const PlanView view(plan);
  const ActivatorBackward<Rows> activator(plan, gradient);
  const Rows grads(grad_hidden);
  float* grad_weights = DataOrNull(gradient.grad_weights);
  ForEachRow(context, plan.rows(), [=] __device__(int64_t row) {
    if (!view.IsUsed(row)) return;
    float dot = 0;
    ForLanesVectors(activator.cols(), [&](int col) {
      const Rows::Raw grad = grads.Fetch(row, col);
      const auto fetched = activator.Fetch(row, col);
      dot += activator.Apply(row, col, fetched, grads.Widen(grad));
    });
    if (grad_weights == nullptr) return;
    dot = WarpSum(dot);
    if (Lane() == 0) grad_weights[row] = dot;
  });
}

void AddDotsWithBias(Context& context, const Plan& plan, PlanRows rows,
                     ConstTensor bias, std::span<float> sums) {
  if (!bias.present() || sums.empty()) return;
  const PlanView view(plan);
  const Rows left(rows.tensor);
  const Rows right(bias);
  const By by = rows.by;
  ForEachRow(context, plan.rows(), [=] __device__(int64_t row) {
    if (!view.IsUsed(row)) return;
    const int group = view.GroupOf(row);
    float dot = 0;
    ForLanesVectors(right.cols(), [&](int col) {
      dot += left.Load(view.Index(row, by), col).Dot(right.Load(group, col));
    });
    dot = WarpSum(dot);
    if (Lane() == 0) sums[row] += dot;
  });
}

}  // namespace moe::cuda

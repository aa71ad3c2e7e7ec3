#include "backends/cuda/products.h"

#include <cstdint>

#include "absl/base/no_destructor.h"
#include "backends/cuda/kernels/dequantize.h"
#include "moe/device/kernels.h"

namespace moe::cuda {

ConstTensor Fitted(Context& context, ConstTensor tensor, DType type,
                   int64_t cols) {
  if (Fits(tensor, type, cols)) return tensor;
  const Tensor copy = context.scratch().AllocateTensor(type, tensor.rows, cols);
  KernelsOf(context)->CopyRows(context, tensor, {}, copy);
  return copy;
}

const Products& Products::For(const Context& context, DType type) {
  static const absl::NoDestructor<Products> stepwise;
  const Products* fused =
      type == DType::kBF16 ? HopperProducts(context) : nullptr;
  return fused != nullptr ? *fused : *stepwise;
}

PlanRows Products::Prepare(Context& context, const Plan& plan, PlanRows rows,
                           DType type, int64_t cols) const {
  if (rows.by == By::kRow || plan.tokens.empty())
    return {Fitted(context, rows.tensor, type, cols)};
  const Tensor copy = context.scratch().AllocateTensor(type, plan.rows(), cols);
  KernelsOf(context)->GatherRows(context, plan.Unweighted(), rows.tensor, copy);
  return {copy};
}

void Products::MultiplyAndActivate(Context& context, const Plan& plan,
                                   PlanRows inputs, const GpuMatrix& matrix,
                                   const Epilogue& epilogue) const {
  const Arena::Scope scope(context.scratch());
  const MatrixView view = matrix.view();
  const DType type = matrix.product_type();
  Tensor product = epilogue.pre.present() ? epilogue.pre : epilogue.hidden;
  const bool in_place = epilogue.pre.present() || !epilogue.gated;
  if (!in_place || view.rows != view.padded_rows ||
      !Fits(product, type, view.rows)) {
    product =
        context.scratch().AllocateTensor(type, plan.rows(), view.padded_rows);
  }
  WithFloats(context, plan, matrix, [&](const Plan& part, ConstTensor weights) {
    Multiply(context, part, inputs, weights, product);
  });
  ApplyEpilogue(context, plan, Columns(product, 0, view.rows), epilogue);
}

void Products::MultiplyBackAndActivate(
    Context& context, const Plan& plan, PlanRows grad_outputs,
    const GpuMatrix& matrix, const ActivationGradient& gradient) const {
  const Arena::Scope scope(context.scratch());
  ActivateBackward(context, plan,
                   InputGradient(context, plan, grad_outputs, matrix),
                   gradient);
}

ConstTensor Products::InputGradient(Context& context, const Plan& plan,
                                    PlanRows grad_outputs,
                                    const GpuMatrix& matrix) const {
  const Tensor product = context.scratch().AllocateTensor(
      matrix.product_type(), plan.rows(), matrix.view().padded_cols);
  WithFloats(context, plan, matrix, [&](const Plan& part, ConstTensor weights) {
    MultiplyBack(context, part, grad_outputs, weights, product);
  });
  if (matrix.spec().format.rotated())
    RotateRows(context, Rotation::kBack, product, product);
  return Columns(product, 0, matrix.spec().cols());
}

}  // namespace moe::cuda

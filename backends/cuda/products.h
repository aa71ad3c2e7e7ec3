// The grouped products of a large batch. This class gathers rows, has CUTLASS
// multiply them, and activates the result. Hopper's does all three in one
// kernel.

#ifndef BACKENDS_CUDA_PRODUCTS_H_
#define BACKENDS_CUDA_PRODUCTS_H_

#include <cstdint>

#include "backends/cuda/gpu_matrix.h"
#include "backends/cuda/kernels/activation.h"
#include "backends/cuda/kernels/plan_view.h"
#include "backends/cuda/layout.h"
#include "moe/base/context.h"

namespace moe::cuda {

// `tensor` with that type and that many columns, aligned and padded with zeros.
// A copy, if it takes one, is in scratch memory.
ConstTensor Fitted(Context& context, ConstTensor tensor, DType type,
                   int64_t cols);

// Every PlanRows below is from Prepare. Tensors have whole, aligned vectors.
class Products {
 public:
  // For operands of that type, on the context's GPU.
  static const Products& For(const Context& context, DType type);

  virtual ~Products() = default;

  // Fits the rows for the calls below. A copy is in scratch memory.
  virtual PlanRows Prepare(Context& context, const Plan& plan, PlanRows rows,
                           DType type, int64_t cols) const;

  // outputs[r] = W_e . inputs[r], where `weights` has each group's W_e in turn.
  // The outputs are f32, or of the inputs' type.
  virtual void Multiply(Context& context, const Plan& plan, PlanRows inputs,
                        ConstTensor weights, Tensor outputs) const;

  // grad_inputs[r] = grad_outputs[r] . W_e, all of one type.
  virtual void MultiplyBack(Context& context, const Plan& plan,
                            PlanRows grad_outputs, ConstTensor weights,
                            Tensor grad_inputs) const;

  // Sums grad_outputs[r] times inputs[r] over each group's rows. `sums` is
  // contiguous, with each group's matrix in turn. It is f32, or else of the
  // inputs' type and overwritten.
  virtual void SumOuterProducts(Context& context, const PlanView& plan,
                                PlanRows grad_outputs, PlanRows inputs,
                                Tensor sums, bool overwrite) const;

  // Applies `epilogue` to W_e . inputs[r].
  virtual void MultiplyAndActivate(Context& context, const Plan& plan,
                                   PlanRows inputs, const GpuMatrix& matrix,
                                   const Epilogue& epilogue) const;

  // ActivateBackward, of grad_outputs[r] . W_e.
  virtual void MultiplyBackAndActivate(
      Context& context, const Plan& plan, PlanRows grad_outputs,
      const GpuMatrix& matrix, const ActivationGradient& gradient) const;

  // Returns grad_outputs[r] . W_e, in scratch memory.
  ConstTensor InputGradient(Context& context, const Plan& plan,
                            PlanRows grad_outputs,
                            const GpuMatrix& matrix) const;
};

// For bf16. Null on any other GPU.
const Products* HopperProducts(const Context& context);

}  // namespace moe::cuda

#endif  // BACKENDS_CUDA_PRODUCTS_H_

// The backend's four operations on an NVIDIA GPU. A small batch takes the
// direct product. A large one takes the grouped products, and so does every
// backward pass.

#include <cstdint>
#include <memory>
#include <span>
#include <utility>

#include "absl/base/no_destructor.h"
#include "backends/cuda/gpu.h"
#include "backends/cuda/gpu_matrix.h"
#include "backends/cuda/kernels/activation.h"
#include "backends/cuda/kernels/dequantize.h"
#include "backends/cuda/kernels/direct_product.h"
#include "backends/cuda/kernels/gpu_kernels.h"
#include "backends/cuda/kernels/split_product.h"
#include "backends/cuda/kernels/weight_gradient.h"
#include "backends/cuda/layout.h"
#include "backends/cuda/link.h"
#include "backends/cuda/products.h"
#include "moe/base/status.h"
#include "moe/plugin/backend.h"

namespace moe::cuda {
namespace {

ConstTensor BiasOf(const Context& context, const Linear& linear) {
  if (linear.bias == nullptr) return {};
  const ParameterSpec& spec = linear.weight->spec();
  return {linear.bias->values(context).data(), spec.groups(), spec.rows()};
}

const Products& ProductsOf(const Context& context, const GpuMatrix& matrix) {
  return Products::For(context, matrix.product_type());
}

// For a product with `matrix` that runs over `cols` columns of them.
PlanRows Prepare(Context& context, const Plan& plan, PlanRows rows,
                 const GpuMatrix& matrix, int64_t cols) {
  return ProductsOf(context, matrix)
      .Prepare(context, plan, rows, matrix.product_type(), cols);
}

// Applies `epilogue` to W_e . x[r or t].
void Multiply(Context& context, const Plan& plan, PlanRows x,
              const GpuMatrix& matrix, const Epilogue& epilogue) {
  if (SuitsSplitProduct(plan, matrix, x.tensor))
    return SplitProduct(context, plan, x.tensor, matrix, epilogue);
  const Arena::Scope scope(context.scratch());
  const int64_t cols = matrix.view().padded_cols;
  const DType type = matrix.product_type();
  if (matrix.spec().format.rotated()) {
    const Tensor rotated =
        context.scratch().AllocateTensor(type, x.tensor.rows, cols);
    RotateRows(context, Rotation::kForward, x.tensor, rotated);
    x.tensor = rotated;
  }
  if (SuitsDirectProduct(plan, matrix)) {
    if (type == DType::kBF16) x.tensor = Fitted(context, x.tensor, type, cols);
    return DirectProduct(context, plan, x.tensor, x.by, matrix, epilogue);
  }
  ProductsOf(context, matrix)
      .MultiplyAndActivate(context, plan,
                           Prepare(context, plan, x, matrix, cols), matrix,
                           epilogue);
}

// `grad_outputs` is prepared. The plan's weights count for the bias alone.
void AddGradients(Context& context, const Plan& plan, const Linear& linear,
                  PlanRows grad_outputs, PlanRows inputs,
                  Gradients& gradients) {
  const GpuMatrix& matrix = GpuMatrix::Of(*linear.weight);
  const ParameterSpec& spec = matrix.spec();
  if (gradients.Tracks(linear.bias)) {
    SumGroupsOf(context, plan, grad_outputs,
                {gradients.Of(*linear.bias, context).data(), spec.groups(),
                 spec.rows()});
  }
  if (!gradients.Tracks(&matrix)) return;
  const Arena::Scope scope(context.scratch());
  const Gradients::Sink sink = gradients.Open(matrix, Side::kDevice);
  const int64_t rows = spec.groups() * spec.rows();
  const WeightGradient gradient{sink.rounded != nullptr
                                    ? Tensor(sink.rounded, rows, spec.cols())
                                    : Tensor(sink.values, rows, spec.cols()),
                                sink.overwrite};
  try {
    if (SuitsSplitProduct(plan, matrix, inputs.tensor)) {
      return FindSplitWeightGradient(context, plan, grad_outputs.tensor,
                                     inputs.tensor, gradient);
    }
    FindWeightGradient(
        context, plan, grad_outputs,
        Prepare(context, plan, inputs, matrix, RoundUp(spec.cols(), kVector)),
        gradient);
  } catch (const DeviceFailure&) {
    // Memory ran out first, and the next pass will add to this gradient.
    if (sink.overwrite) context.stream()->FillWithZeros(gradient.values);
    throw;
  }
}

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(Setup& /*setup*/) {}

  absl::StatusOr<Device*> OpenDevice() const override {
    static const absl::NoDestructor<GpuKernels> kernels;
    return Gpu::Current(*kernels);
  }

  std::unique_ptr<Parameter> NewMatrix(ParameterSpec spec) const override {
    return std::make_unique<GpuMatrix>(std::move(spec));
  }

  DType ActivationType(const Format& format) const override {
    return GpuMatrix::ProductType(format);
  }

  DType SumType(const Format& format) const override {
    return GpuMatrix::ProductType(format);
  }

  int64_t PreActivationWidth(const ParameterSpec& spec) const override {
    return spec.rows();
  }

  absl::Status Project(Context& context, const Plan& plan, ConstTensor x,
                       const Linear& linear, const Activation& activation,
                       Tensor hidden, Tensor pre) const override {
    if (plan.rows() == 0) return absl::OkStatus();
    Multiply(context, plan, {x, By::kToken}, GpuMatrix::Of(*linear.weight),
             {BiasOf(context, linear), activation, linear.weight->spec().gated,
              hidden, pre, linear.addend});
    return absl::OkStatus();
  }

  absl::Status ProjectAndSum(Context& context, const Plan& plan,
                             ConstTensor hidden, const Linear& linear,
                             Tensor y) const override {
    if (plan.rows() == 0) return absl::OkStatus();
    const Arena::Scope scope(context.scratch());
    const GpuMatrix& matrix = GpuMatrix::Of(*linear.weight);
    const Tensor outputs = context.scratch().AllocateTensor(
        matrix.product_type(), plan.rows(), y.cols);
    Multiply(context, plan, {hidden}, matrix,
             {.bias = BiasOf(context, linear), .hidden = outputs});
    KernelsOf(context)->SumRows(context, plan, outputs, By::kRow, y);
    return absl::OkStatus();
  }

  absl::Status ProjectAndSumBackward(Context& context, const Plan& plan,
                                     ConstTensor pre,
                                     const Activation& activation, bool gated,
                                     const Linear& linear, ConstTensor grad_y,
                                     Tensor grad_pre,
                                     std::span<float> grad_weights,
                                     Gradients& gradients) const override {
    if (plan.rows() == 0) return absl::OkStatus();
    const Arena::Scope scope(context.scratch());
    const GpuMatrix& matrix = GpuMatrix::Of(*linear.weight);
    const PlanRows grad_rows = Prepare(context, plan, {grad_y, By::kToken},
                                       matrix, matrix.view().padded_rows);
    const Tensor weighted_hidden =
        gradients.Tracks(&matrix)
            ? context.scratch().AllocateTensor(
                  matrix.product_type(), plan.rows(), matrix.spec().cols())
            : Tensor();
    ProductsOf(context, matrix)
        .MultiplyBackAndActivate(context, plan, grad_rows, matrix,
                                 {.activation = activation,
                                  .gated = gated,
                                  .pre = pre,
                                  .grad_pre = grad_pre,
                                  .weighted_hidden = weighted_hidden,
                                  .grad_weights = grad_weights});
    AddDotsWithBias(context, plan, grad_rows, BiasOf(context, linear),
                    grad_weights);
    AddGradients(context, plan, linear, grad_rows, {weighted_hidden},
                 gradients);
    return absl::OkStatus();
  }

  absl::Status ProjectBackward(Context& context, const Plan& plan,
                               ConstTensor x, const Linear& linear,
                               ConstTensor grad_pre, Tensor grad_x,
                               Gradients& gradients) const override {
    if (plan.rows() == 0) return absl::OkStatus();
    const Arena::Scope scope(context.scratch());
    const GpuMatrix& matrix = GpuMatrix::Of(*linear.weight);
    const Plan unweighted = plan.Unweighted();
    const PlanRows grad_rows =
        Prepare(context, plan, {grad_pre}, matrix, matrix.view().padded_rows);
    AddGradients(context, unweighted, linear, grad_rows, {x, By::kToken},
                 gradients);
    if (!grad_x.present()) return absl::OkStatus();
    const ConstTensor grad_inputs =
        SuitsSplitProduct(plan, matrix, grad_x)
            ? RoundedInputGradient(context, plan, grad_pre, matrix)
            : ProductsOf(context, matrix)
                  .InputGradient(context, plan, grad_rows, matrix);
    KernelsOf(context)->SumRows(context, unweighted, grad_inputs, By::kRow,
                                grad_x);
    return absl::OkStatus();
  }
};

MOE_REGISTER_BACKEND(CudaBackend, "cuda", "NVIDIA GPUs from Ampere on");

}  // namespace

void LinkBackend() {}

}  // namespace moe::cuda

// The backend's four operations on an NVIDIA GPU. A small batch takes one
// kernel for each product. A large one takes a gather, a grouped GEMM and an
// epilogue, and so does every backward pass.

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
#include "backends/cuda/kernels/gemm_setup.h"
#include "backends/cuda/kernels/gpu_kernels.h"
#include "backends/cuda/kernels/split_product.h"
#include "backends/cuda/layout.h"
#include "backends/cuda/link.h"
#include "moe/base/status.h"
#include "moe/plugin/backend.h"

namespace moe::cuda {
namespace {

// As Fitted, with a row for each of the plan's.
ConstTensor FittedRows(Context& context, const Plan& plan, ConstTensor tensor,
                       By by, DType type, int64_t cols) {
  if (by == By::kRow || plan.tokens.empty())
    return Fitted(context, tensor, type, cols);
  const Tensor rows = context.scratch().AllocateTensor(type, plan.rows(), cols);
  KernelsOf(context)->GatherRows(context, plan.Unweighted(), tensor, rows);
  return rows;
}

ConstTensor BiasOf(const Context& context, const Linear& linear) {
  if (linear.bias == nullptr) return {};
  const ParameterSpec& spec = linear.weight->spec();
  return {linear.bias->values(context).data(), spec.groups(), spec.rows()};
}

// Applies `epilogue` to W_e . x[r or t].
void Multiply(Context& context, const Plan& plan, ConstTensor x, By by,
              const GpuMatrix& matrix, const Epilogue& epilogue) {
  if (SuitsSplitProduct(plan, matrix, x))
    return SplitProduct(context, plan, x, matrix, epilogue);
  const Arena::Scope scope(context.scratch());
  const MatrixView view = matrix.view();
  const DType type = matrix.product_type();
  if (matrix.spec().format.rotated()) {
    const Tensor rotated =
        context.scratch().AllocateTensor(type, x.rows, view.padded_cols);
    RotateRows(context, Rotation::kForward, x, rotated);
    x = rotated;
  }
  if (SuitsDirectProduct(plan, matrix)) {
    if (type == DType::kBF16) x = Fitted(context, x, type, view.padded_cols);
    return DirectProduct(context, plan, x, by, matrix, epilogue);
  }
  Tensor product = epilogue.pre.present() ? epilogue.pre : epilogue.hidden;
  const bool in_place = epilogue.pre.present() || !epilogue.gated;
  if (!in_place || view.rows != view.padded_rows ||
      !Fits(product, type, view.rows)) {
    product =
        context.scratch().AllocateTensor(type, plan.rows(), view.padded_rows);
  }
  const ConstTensor inputs =
      FittedRows(context, plan, x, by, type, view.padded_cols);
  WithFloats(context, plan, matrix, [&](const Plan& part, ConstTensor weights) {
    MultiplyRows(context, part, inputs, weights, product);
  });
  ApplyEpilogue(context, plan, Columns(product, 0, view.rows), epilogue);
}

// Returns grad_outputs[r] . W_e, in scratch memory. `grad_outputs` is fitted.
ConstTensor MultiplyBack(Context& context, const Plan& plan,
                         ConstTensor grad_outputs, const GpuMatrix& matrix) {
  const Tensor product = context.scratch().AllocateTensor(
      matrix.product_type(), plan.rows(), matrix.view().padded_cols);
  WithFloats(context, plan, matrix, [&](const Plan& part, ConstTensor weights) {
    MultiplyRowsBack(context, part, grad_outputs, weights, product);
  });
  if (matrix.spec().format.rotated())
    RotateRows(context, Rotation::kBack, product, product);
  return Columns(product, 0, matrix.spec().cols());
}

// `grad_outputs` is fitted. The plan's weights count for the bias alone.
void AddGradients(Context& context, const Plan& plan, const Linear& linear,
                  ConstTensor grad_outputs, ConstTensor inputs, By by,
                  Gradients& gradients) {
  const ParameterSpec& spec = linear.weight->spec();
  if (gradients.Tracks(linear.bias)) {
    KernelsOf(context)->SumGroups(context, plan, grad_outputs,
                                  {gradients.Of(*linear.bias, context).data(),
                                   spec.groups(), spec.rows()});
  }
  if (!gradients.Tracks(linear.weight)) return;
  const Arena::Scope scope(context.scratch());
  const Gradients::Sink sink = gradients.Open(*linear.weight, Side::kDevice);
  const int64_t rows = spec.groups() * spec.rows();
  const Tensor values = sink.rounded != nullptr
                            ? Tensor(sink.rounded, rows, spec.cols())
                            : Tensor(sink.values, rows, spec.cols());
  try {
    const WeightGradient gradient{values, sink.overwrite};
    if (SuitsSplitProduct(plan, GpuMatrix::Of(*linear.weight), inputs))
      return SumSplitOuterProducts(context, plan, grad_outputs, inputs,
                                   gradient);
    SumOuterProducts(context, plan, grad_outputs,
                     FittedRows(context, plan, inputs, by, grad_outputs.type,
                                RoundUp(spec.cols(), kVector)),
                     gradient);
  } catch (const DeviceFailure&) {
    // Memory ran out first, and the next pass will add to this gradient.
    if (sink.overwrite) context.stream()->FillWithZeros(values);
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
    const Arena::Scope scope(context.scratch());
    const bool gated = linear.weight->spec().gated;
    if (!hidden.present()) {
      hidden = context.scratch().AllocateTensor(pre.type, pre.rows,
                                                pre.cols / (gated ? 2 : 1));
    }
    Multiply(context, plan, x, By::kToken, GpuMatrix::Of(*linear.weight),
             {BiasOf(context, linear), activation, gated, hidden, pre,
              linear.addend});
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
    Multiply(context, plan, hidden, By::kRow, matrix,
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
    const DType type = matrix.product_type();
    const ConstTensor grad_rows = FittedRows(context, plan, grad_y, By::kToken,
                                             type, matrix.view().padded_rows);
    const Tensor weighted_hidden =
        gradients.Tracks(&matrix) ? context.scratch().AllocateTensor(
                                        type, plan.rows(), matrix.spec().cols())
                                  : Tensor();
    ConstTensor grad_hidden = MultiplyBack(context, plan, grad_rows, matrix);
    if (linear.addend.present()) {
      const Tensor sum =
          context.scratch().AllocateTensor(type, plan.rows(), grad_hidden.cols);
      ApplyEpilogue(context, plan, grad_hidden,
                    {.hidden = sum, .addend = linear.addend});
      grad_hidden = sum;
    }
    ActivateBackward(context, plan,
                     {.activation = activation,
                      .gated = gated,
                      .pre = pre,
                      .grad_rows = grad_rows,
                      .grad_hidden = grad_hidden,
                      .bias = BiasOf(context, linear),
                      .grad_pre = grad_pre,
                      .weighted_hidden = weighted_hidden,
                      .grad_weights = grad_weights});
    AddGradients(context, plan, linear, grad_rows, weighted_hidden, By::kRow,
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
    grad_pre = Fitted(context, grad_pre, matrix.product_type(),
                      matrix.view().padded_rows);
    AddGradients(context, plan.Unweighted(), linear, grad_pre, x, By::kToken,
                 gradients);
    if (!grad_x.present()) return absl::OkStatus();
    const auto multiply = SuitsSplitProduct(plan, matrix, grad_x)
                              ? MultiplyBackRounded
                              : MultiplyBack;
    KernelsOf(context)->SumRows(context, plan.Unweighted(),
                                multiply(context, plan, grad_pre, matrix),
                                By::kRow, grad_x);
    return absl::OkStatus();
  }
};

MOE_REGISTER_BACKEND(CudaBackend, "cuda", "NVIDIA GPUs from Ampere on");

}  // namespace

void LinkBackend() {}

}  // namespace moe::cuda

// The fast CPU backend: each operation is one or two grouped products over
// packed weights, with the rest of its work fused into their epilogues.

#include <algorithm>
#include <cstdint>
#include <memory>
#include <span>
#include <utility>

#include "backends/highway/grouped_product.h"
#include "backends/highway/kernels/epilogues.h"
#include "backends/highway/packed_matrix.h"
#include "backends/highway/weight_gradient.h"
#include "moe/plugin/backend.h"
#include "moe/simd/rows.h"

namespace moe {
namespace {

const PackedMatrix& Packed(const Linear& linear) {
  return static_cast<const PackedMatrix&>(*linear.weight);
}

const float* BiasOf(const Linear& linear) {
  return linear.bias == nullptr ? nullptr : linear.bias->values().data();
}

const float* WeightsOf(const Plan& plan) {
  return plan.weights.empty() ? nullptr : plan.weights.data();
}

// Prefetches the part of `tensor` that a tile will touch, `cols` for each
// panel.
void PrefetchTile(ConstTensor tensor, const TileSums& sums, int64_t cols) {
  for (int64_t r = sums.first; tensor.present() && r < sums.first + sums.count;
       ++r) {
    PrefetchBytes(tensor.At(r, sums.panel * cols), cols * SizeOf(tensor.type));
  }
}

class Activator final : public TileSink {
 public:
  explicit Activator(const ActivationStage& stage) : stage_(stage) {}

  void Expect(const TileSums& sums) const override {
    PrefetchTile(stage_.hidden, sums, stage_.gated ? kHalfPanel : kPanel);
    PrefetchTile(stage_.pre, sums, kPanel);
  }
  void Take(const TileSums& sums) const override { ActivateTile(stage_, sums); }

 private:
  ActivationStage stage_;
};

class BackwardActivator final : public TileSink {
 public:
  explicit BackwardActivator(const ActivationBackwardStage& stage)
      : stage_(stage) {}

  void Expect(const TileSums& sums) const override {
    const int64_t pre_cols = stage_.gated ? 2 * kPanel : kPanel;
    PrefetchTile(stage_.pre, sums, pre_cols);
    PrefetchTile(stage_.grad_pre, sums, pre_cols);
    PrefetchTile(stage_.weighted_hidden, sums, kPanel);
  }
  void Take(const TileSums& sums) const override {
    ActivateTileBackward(stage_, sums);
  }

 private:
  ActivationBackwardStage stage_;
};

// A forward product over the plan, with its input prepared in scratch memory.
GroupedProduct OverGroups(Context& context, const Product& product,
                          const Plan& plan, const Linear& linear,
                          ConstTensor input, By by) {
  const int64_t panels = Packed(linear).order().panels();
  const ConstTensor prepared =
      PrepareInput(context, product.input(), input, plan.rows() * panels);
  return {product, Packed(linear), BiasOf(linear), panels, plan, prepared, by};
}

// Adds weights[r] * grad_out[r] to the gradient of each row's bias.
void AddBiasGradient(const Context& context, const Plan& plan,
                     const Linear& linear, GradientFactor grad_out,
                     const float* weights, Gradients& gradients) {
  if (!gradients.Tracks(linear.bias)) return;
  const std::span<float> grad = gradients.Of(*linear.bias);
  const PanelOrder& order = Packed(linear).order();
  const int64_t outputs = linear.weight->spec().rows();
  const RowList rows{grad_out.tensor, grad_out.index, 0, plan.rows()};
  const int64_t cost = CeilDiv(plan.rows(), plan.groups()) * kPanel;
  context.ForRanges(
      plan.groups() * order.panels(), cost,
      [&](int64_t begin, int64_t end, int /*worker*/) {
        for (int64_t i = begin; i < end; ++i) {
          const int64_t group = i / order.panels();
          const int64_t panel = i % order.panels();
          order.ForEachRun(panel, [&](int64_t column, int64_t first,
                                      int64_t count) {
            for (int64_t r = plan.offsets[group]; r < plan.offsets[group + 1];
                 ++r) {
              AddScaled(weights == nullptr ? 1 : weights[r], rows.tensor.type,
                        rows.At(r, panel * kPanel + column),
                        grad.subspan(group * outputs + first, count));
            }
          });
        }
      });
}

// Adds up each row's parts of <G, hidden>, and <grad_y, bias>.
void SumWeightGradients(const Context& context, const Plan& plan,
                        ConstTensor dots, const Linear& linear,
                        ConstTensor grad_y, std::span<float> grad_weights) {
  const int64_t cost = dots.rows + (linear.bias == nullptr ? 0 : grad_y.cols);
  context.ForRanges(
      std::ssize(grad_weights), cost,
      [&](int64_t begin, int64_t end, int /*worker*/) {
        const std::span<float> part = grad_weights.subspan(begin, end - begin);
        std::ranges::fill(part, 0.0F);
        for (int64_t panel = 0; panel < dots.rows; ++panel)
          AddScaled(1, DType::kF32, dots.At(panel, begin), part);
        for (int64_t r = begin; linear.bias != nullptr && r < end; ++r) {
          const int64_t group = std::ranges::upper_bound(plan.offsets, r) -
                                plan.offsets.begin() - 1;
          grad_weights[r] += Dot(
              grad_y.type, grad_y.At(plan.tokens[r]),
              linear.bias->values().subspan(group * grad_y.cols, grad_y.cols));
        }
      });
}

class HighwayBackend final : public Backend {
 public:
  explicit HighwayBackend(Setup& /*setup*/) {}

  std::unique_ptr<Parameter> NewMatrix(ParameterSpec spec) const override {
    return std::make_unique<PackedMatrix>(std::move(spec));
  }

  DType ActivationType(const Format& format) const override {
    return InputLayout(TileKernels::ForThisCpu(), format, 0).type();
  }

  int64_t PreActivationWidth(const ParameterSpec& spec) const override {
    return PanelOrder(spec).width();
  }

  absl::Status Project(Context& context, const Plan& plan, ConstTensor x,
                       const Linear& linear, const Activation& activation,
                       Tensor hidden, Tensor pre) const override {
    const Arena::Scope scope(context.scratch());
    const PackedMatrix& matrix = Packed(linear);
    const Product product = ForwardProduct(matrix);
    OverGroups(context, product, plan, linear, x, By::kToken)
        .ForEachTile(context,
                     Activator({activation, matrix.spec().gated, hidden, pre}));
    return absl::OkStatus();
  }

  absl::Status ProjectAndSum(Context& context, const Plan& plan,
                             ConstTensor hidden, const Linear& linear,
                             Tensor y) const override {
    const Arena::Scope scope(context.scratch());
    const Product product = ForwardProduct(Packed(linear));
    OverGroups(context, product, plan, linear, hidden, By::kRow)
        .SumInto(context, WeightsOf(plan), y);
    return absl::OkStatus();
  }

  absl::Status ProjectAndSumBackward(Context& context, const Plan& plan,
                                     ConstTensor pre,
                                     const Activation& activation, bool gated,
                                     const Linear& linear, ConstTensor grad_y,
                                     Tensor grad_pre,
                                     std::span<float> grad_weights,
                                     Gradients& gradients) const override {
    Arena& scratch = context.scratch();
    const Arena::Scope scope(scratch);
    const PackedMatrix& matrix = Packed(linear);
    const Product product = TransposedProduct(matrix);

    const int64_t width = matrix.spec().cols();
    const int64_t panels = CeilDiv(width, kPanel);
    const ConstTensor grad_out =
        PrepareInput(context, product.input(), grad_y, plan.rows() * panels);
    const bool tracked = gradients.Tracks(&matrix);
    const ActivationBackwardStage stage{
        .activation = activation,
        .gated = gated,
        .width = width,
        .weights = WeightsOf(plan),
        .pre = pre,
        .grad_pre = grad_pre,
        .weighted_hidden =
            tracked ? scratch.AllocateTensor(grad_out.type, plan.rows(), width)
                    : Tensor(),
        .dots = scratch.AllocateTensor(DType::kF32, panels, plan.rows())};
    GroupedProduct{product, matrix, nullptr, panels, plan, grad_out, By::kToken}
        .ForEachTile(context, BackwardActivator(stage));
    SumWeightGradients(context, plan, stage.dots, linear, grad_y, grad_weights);
    if (tracked) {
      AddWeightGradient(
          context, TileKernels::ForThisCpu(), product.input().arithmetic(),
          plan, matrix, {grad_out, plan.tokens.data()},
          {stage.weighted_hidden, nullptr}, gradients.Open(matrix));
    }
    AddBiasGradient(context, plan, linear, {grad_y, plan.tokens.data()},
                    WeightsOf(plan), gradients);
    return absl::OkStatus();
  }

  absl::Status ProjectBackward(Context& context, const Plan& plan,
                               ConstTensor x, const Linear& linear,
                               ConstTensor grad_pre, Tensor grad_x,
                               Gradients& gradients) const override {
    const Arena::Scope scope(context.scratch());
    const PackedMatrix& matrix = Packed(linear);
    const Product product = TransposedProduct(matrix);
    const int64_t panels = CeilDiv(x.cols, kPanel);
    const ConstTensor grad_out =
        PrepareInput(context, product.input(), grad_pre, plan.rows() * panels);
    if (grad_x.present()) {
      GroupedProduct{product, matrix, nullptr, panels, plan, grad_out, By::kRow}
          .SumInto(context, nullptr, grad_x);
    }
    if (gradients.Tracks(&matrix)) {
      const TileKernels kernels = TileKernels::ForThisCpu();
      const InputLayout layout(kernels, TransposedFormat(matrix.spec().format),
                               x.cols);
      AddWeightGradient(
          context, kernels, layout.arithmetic(), plan, matrix,
          {grad_out, nullptr},
          {PrepareInput(context, layout, x, plan.rows()), plan.tokens.data()},
          gradients.Open(matrix));
    }
    AddBiasGradient(context, plan, linear, {grad_pre, nullptr}, nullptr,
                    gradients);
    return absl::OkStatus();
  }

 private:
  static Product ForwardProduct(const PackedMatrix& matrix) {
    return Product::Forward(TileKernels::ForThisCpu(), matrix.spec().format,
                            matrix.spec().cols());
  }

  static Product TransposedProduct(const PackedMatrix& matrix) {
    return Product::Transposed(TileKernels::ForThisCpu(), matrix.spec().format,
                               matrix.order().width(), matrix.spec().cols());
  }
};

MOE_REGISTER_BACKEND(HighwayBackend, "highway",
                     "SIMD kernels on all the CPU's cores");

}  // namespace
}  // namespace moe

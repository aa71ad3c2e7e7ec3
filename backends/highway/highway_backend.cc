// The fast CPU backend: each operation is one or two grouped products with
// the rest of its work fused into their epilogues.

#include <algorithm>
#include <cstdint>
#include <memory>
#include <span>
#include <utility>

#include "backends/highway/cpu_matrix.h"
#include "backends/highway/grouped_product.h"
#include "backends/highway/prepare.h"
#include "backends/highway/waves.h"
#include "backends/highway/weight_gradient.h"
#include "moe/kernels/epilogues.h"
#include "moe/plugin/backend.h"
#include "moe/simd/rows.h"

namespace moe {
namespace {

const CpuMatrix& MatrixOf(const Linear& linear) {
  return static_cast<const CpuMatrix&>(*linear.weight);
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

void AddToTile(ConstTensor addend, const TileSums& sums) {
  const int64_t col = sums.panel * kPanel;
  for (int64_t r = 0; addend.present() && r < sums.count; ++r) {
    AddScaled(1, addend.type, addend.At(sums.first + r, col),
              std::span(sums.values + r * kPanel,
                        std::min(kPanel, addend.cols - col)));
  }
}

class Activator final : public TileSink {
 public:
  Activator(const ActivationStage& stage, ConstTensor addend)
      : stage_(stage), addend_(addend) {}

  void Expect(const TileSums& sums) const override {
    PrefetchTile(stage_.hidden, sums, stage_.gated ? kHalfPanel : kPanel);
    PrefetchTile(stage_.pre, sums, kPanel);
    PrefetchTile(addend_, sums, kPanel);
  }
  void Take(const TileSums& sums) const override {
    AddToTile(addend_, sums);
    ActivateTile(stage_, sums);
  }

 private:
  ActivationStage stage_;
  ConstTensor addend_;
};

class BackwardActivator final : public TileSink {
 public:
  BackwardActivator(const ActivationBackwardStage& stage, ConstTensor addend)
      : stage_(stage), addend_(addend) {}

  void Expect(const TileSums& sums) const override {
    const int64_t pre_cols = stage_.gated ? 2 * kPanel : kPanel;
    PrefetchTile(stage_.pre, sums, pre_cols);
    PrefetchTile(stage_.grad_pre, sums, pre_cols);
    PrefetchTile(stage_.weighted_hidden, sums, kPanel);
    PrefetchTile(addend_, sums, kPanel);
  }
  void Take(const TileSums& sums) const override {
    AddToTile(addend_, sums);
    ActivateTileBackward(stage_, sums);
  }

 private:
  ActivationBackwardStage stage_;
  ConstTensor addend_;
};

// The input of a matrix's forward product, in scratch memory if need be.
ConstTensor InputFor(Context& context, const Plan& plan,
                     const CpuMatrix& matrix, ConstTensor input) {
  return PrepareInput(context, matrix.forward().input(), input,
                      plan.rows() * matrix.order().panels());
}

GroupedProduct ForwardProduct(const Plan& plan, const Linear& linear,
                              ConstTensor prepared, By by) {
  const CpuMatrix& matrix = MatrixOf(linear);
  return {matrix.forward(),
          matrix.storage(),
          matrix.order(),
          BiasOf(linear),
          matrix.order().panels(),
          plan,
          prepared,
          by,
          WavesFor(matrix.storage())};
}

// `grad_out` has its columns in the order of the panels, and is prepared.
GroupedProduct BackwardProduct(Context& context, const Plan& plan,
                               const CpuMatrix& matrix, ConstTensor grad_out,
                               By by) {
  if (const PlainOutputs* plain = matrix.plain_outputs();
      plain != nullptr && plain->order.gated()) {
    grad_out = InStoredOrder(context, *plain, grad_out);
  }
  return {matrix.backward(),
          matrix.storage(),
          matrix.order(),
          nullptr,
          CeilDiv(matrix.spec().cols(), kPanel),
          plan,
          grad_out,
          by,
          WavesFor(matrix.storage())};
}

// A factor of a backward product or of a weight gradient.
ConstTensor AsFloats(Context& context, const CpuMatrix& matrix,
                     ConstTensor rows, int64_t reads) {
  return PrepareInput(context, {matrix.float_tiles().type(), rows.cols}, rows,
                      reads);
}

// Adds weights[r] * grad_out[r] to the gradient of each row's bias.
void AddBiasGradient(const Context& context, const Plan& plan,
                     const Linear& linear, GradientFactor grad_out,
                     const float* weights, Gradients& gradients) {
  if (!gradients.Tracks(linear.bias)) return;
  const std::span<float> grad = gradients.Of(*linear.bias);
  const PanelOrder& order = MatrixOf(linear).order();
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
    return std::make_unique<CpuMatrix>(std::move(spec));
  }

  DType ActivationType(const Format& format) const override {
    return FloatTilesFor(format).type();
  }

  int64_t PreActivationWidth(const ParameterSpec& spec) const override {
    return PanelOrder(spec.rows(), spec.gated).width();
  }

  absl::Status Project(Context& context, const Plan& plan, ConstTensor x,
                       const Linear& linear, const Activation& activation,
                       Tensor hidden, Tensor pre) const override {
    const Arena::Scope scope(context.scratch());
    const CpuMatrix& matrix = MatrixOf(linear);
    ForwardProduct(plan, linear, InputFor(context, plan, matrix, x), By::kToken)
        .ForEachTile(context,
                     Activator({activation, matrix.spec().gated, hidden, pre},
                               linear.addend));
    return absl::OkStatus();
  }

  absl::Status ProjectEach(
      Context& context, const Plan& plan, ConstTensor x,
      std::span<const Projection> projections) const override {
    const Arena::Scope scope(context.scratch());
    const std::span<ConstTensor> inputs =
        context.scratch().Allocate<ConstTensor>(std::ssize(projections));
    for (size_t i = 0; i < projections.size(); ++i) {
      const auto& [linear, y] = projections[i];
      const CpuMatrix& matrix = MatrixOf(linear);
      size_t alike = 0;
      while (MatrixOf(projections[alike].linear).forward().input() !=
             matrix.forward().input())
        ++alike;
      inputs[i] =
          alike < i ? inputs[alike] : InputFor(context, plan, matrix, x);
      ForwardProduct(plan, linear, inputs[i], By::kToken)
          .ForEachTile(context, Activator({.hidden = y}, linear.addend));
    }
    return absl::OkStatus();
  }

  absl::Status ProjectAndSum(Context& context, const Plan& plan,
                             ConstTensor hidden, const Linear& linear,
                             Tensor y) const override {
    const Arena::Scope scope(context.scratch());
    const CpuMatrix& matrix = MatrixOf(linear);
    ForwardProduct(plan, linear, InputFor(context, plan, matrix, hidden),
                   By::kRow)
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
    const CpuMatrix& matrix = MatrixOf(linear);

    const int64_t width = matrix.spec().cols();
    const int64_t panels = CeilDiv(width, kPanel);
    const ConstTensor grad_out =
        AsFloats(context, matrix, grad_y, plan.rows() * panels);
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
    BackwardProduct(context, plan, matrix, grad_out, By::kToken)
        .ForEachTile(context, BackwardActivator(stage, linear.addend));
    SumWeightGradients(context, plan, stage.dots, linear, grad_y, grad_weights);
    if (tracked) {
      AddWeightGradient(context, plan, matrix, {grad_out, plan.tokens.data()},
                        {stage.weighted_hidden, nullptr},
                        gradients.Open(matrix));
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
    const CpuMatrix& matrix = MatrixOf(linear);
    const int64_t panels = CeilDiv(x.cols, kPanel);
    const ConstTensor grad_out =
        AsFloats(context, matrix, grad_pre, plan.rows() * panels);
    if (grad_x.present()) {
      BackwardProduct(context, plan, matrix, grad_out, By::kRow)
          .SumInto(context, nullptr, grad_x);
    }
    if (gradients.Tracks(&matrix)) {
      AddWeightGradient(
          context, plan, matrix, {grad_out, nullptr},
          {AsFloats(context, matrix, x, plan.rows()), plan.tokens.data()},
          gradients.Open(matrix));
    }
    AddBiasGradient(context, plan, linear, {grad_pre, nullptr}, nullptr,
                    gradients);
    return absl::OkStatus();
  }
};

MOE_REGISTER_BACKEND(HighwayBackend, "highway",
                     "SIMD kernels on all the CPU's cores");

}  // namespace
}  // namespace moe

#include "moe/dense/dense_layer.h"

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "moe/base/status.h"
#include "moe/device/transfer.h"

namespace moe {
namespace {

absl::Status CheckWidth(std::string_view field, int64_t width) {
  if (width >= 1 && width <= kLargestWidth) return absl::OkStatus();
  return Invalid(field, " is ", width, ", but must be from 1 to ",
                 kLargestWidth);
}

absl::Status CheckTensor(Context& side, std::string_view name,
                         ConstTensor tensor, int64_t rows, int64_t cols) {
  if (tensor.rows != rows || tensor.cols != cols || rows < 0 ||
      rows > INT32_MAX) {
    return Invalid(name, " is [", tensor.rows, ", ", tensor.cols,
                   "], but must be [", rows, ", ", cols, "]");
  }
  if (rows == 0) return absl::OkStatus();
  if (tensor.data == nullptr || tensor.stride < cols)
    return Invalid(name, " has no memory, or rows that overlap");
  if (!Reaches(side, tensor.data))
    return Invalid(name, " is not in the memory of the layer's device");
  return absl::OkStatus();
}

bool Overlap(ConstTensor a, ConstTensor b) {
  return a.rows > 0 && b.rows > 0 && a.data < b.At(b.rows - 1, b.cols) &&
         b.data < a.At(a.rows - 1, a.cols);
}

}  // namespace

absl::StatusOr<DenseLayer> DenseLayer::Create(const DenseConfig& config) {
  MOE_RETURN_IF_ERROR(CheckWidth("inputs", config.inputs));
  MOE_RETURN_IF_ERROR(CheckWidth("outputs", config.outputs));
  const int group = config.weights.scale_group;
  if (group < 1 || group > Format::kLargestScaleGroup ||
      group % Format::kScaleGroupMultiple != 0) {
    return Invalid("weights.scale_group is ", group,
                   ", but must be a multiple of ", Format::kScaleGroupMultiple,
                   " up to ", Format::kLargestScaleGroup);
  }
  DenseLayer layer;
  layer.config_ = config;
  MOE_ASSIGN_OR_RETURN(layer.backend_, NewBackend(config.backend));
  layer.linear_.weight = layer.parameters_.Add(layer.backend_->NewMatrix(
      {.name = "weight",
       .shape = {config.outputs, config.inputs},
       .format = config.weights,
       .initial_deviation = 1 / std::sqrt(static_cast<float>(config.inputs))}));
  if (config.bias) {
    layer.linear_.bias =
        layer.parameters_.AddHost({.name = "bias", .shape = {config.outputs}});
  }
  MOE_ASSIGN_OR_RETURN(layer.device_, layer.backend_->OpenDevice());
  layer.parameters_.PlaceOn(layer.device_);
  return layer;
}

absl::Status DenseLayer::Check(Context& side, ConstTensor x,
                               ConstTensor y) const {
  for (int64_t i = 0; i < parameters_.size(); ++i) {
    if (!parameters_[i].has_values()) {
      return absl::FailedPreconditionError(
          absl::StrCat(parameters_[i].spec().name, " has no values"));
    }
  }
  MOE_RETURN_IF_ERROR(
      CheckTensor(side, "the input", x, x.rows, config_.inputs));
  return CheckTensor(side, "the output", y, x.rows, config_.outputs);
}

absl::Status DenseLayer::Run(
    Context& context, absl::FunctionRef<absl::Status(Context&)> body) const {
  return CatchFailures([&] {
    Context& side = context.On(device_);
    side.scratch().set_capturing(side.Capturing());
    const Arena::Scope host_scope(side.host().scratch());
    const Arena::Scope side_scope(side.scratch());
    return body(side);
  });
}

absl::Status DenseLayer::Forward(Context& context, ConstTensor x,
                                 Tensor y) const {
  const Output outputs[] = {{*this, y}};
  return Forward(context, x, outputs);
}

absl::Status DenseLayer::Forward(Context& context, ConstTensor x,
                                 std::span<const Output> outputs) {
  if (outputs.empty()) return absl::OkStatus();
  const DenseLayer& first = outputs.front().layer;
  return first.Run(context, [&](Context& side) {
    const std::span<Projection> projections =
        side.host().scratch().Allocate<Projection>(std::ssize(outputs));
    for (size_t i = 0; i < outputs.size(); ++i) {
      const auto& [layer, y] = outputs[i];
      if (layer.config_.backend.type != first.config_.backend.type ||
          layer.device_ != first.device_) {
        return Invalid("layer ", i,
                       " has another backend or device than layer 0");
      }
      MOE_RETURN_IF_ERROR(layer.Check(side, x, y));
      if (Overlap(x, y)) return Invalid("the output overlaps the input");
      projections[i] = {layer.linear_, y};
    }
    if (x.rows == 0) return absl::OkStatus();
    return first.backend_->ProjectEach(
        side, Plan::Dense(x.rows, side.scratch()), x, projections);
  });
}

absl::Status DenseLayer::Backward(Context& context, ConstTensor x,
                                  ConstTensor grad_y, Tensor grad_x,
                                  Gradients& gradients) const {
  return Run(context, [&](Context& side) {
    MOE_RETURN_IF_ERROR(Check(side, x, grad_y));
    if (side.Capturing()) MOE_RETURN_IF_ERROR(gradients.CheckCapturable());
    if (grad_x.present()) {
      MOE_RETURN_IF_ERROR(CheckTensor(side, "the input's gradient", grad_x,
                                      x.rows, config_.inputs));
      if (grad_x.type != DType::kF32)
        return Invalid("the input's gradient must be f32");
      const bool reads_x = gradients.Tracks(linear_.weight);
      if ((reads_x && Overlap(grad_x, x)) || Overlap(grad_x, grad_y))
        return Invalid(
            "the input's gradient overlaps what it is computed from");
      FillWithZeros(side, grad_x);
    }
    if (x.rows > 0) {
      MOE_RETURN_IF_ERROR(
          backend_->ProjectBackward(side, Plan::Dense(x.rows, side.scratch()),
                                    x, linear_, grad_y, grad_x, gradients));
    }
    gradients.Settle();
    return absl::OkStatus();
  });
}

absl::Status DenseLayer::BackwardInput(Context& context, ConstTensor grad_y,
                                       Tensor grad_x) const {
  Gradients none;
  return Backward(context, /*x=*/grad_x, grad_y, grad_x, none);
}

}  // namespace moe

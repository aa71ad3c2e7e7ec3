#include "experts/adapter.h"

#include <cmath>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"
#include "moe/base/status.h"
#include "moe/device/rows.h"
#include "moe/device/transfer.h"

namespace moe {
namespace {

constexpr Activation kIdentity = {.function = Activation::Function::kIdentity};

}  // namespace

std::optional<Adapter> Adapter::Add(const Expert::Setup& setup,
                                    std::string_view name,
                                    const LinearShape& shape,
                                    const AdapterOptions& common) {
  const int64_t rank =
      setup.options.Int(absl::StrCat(name, "_lora_rank"), common.rank,
                        "this matrix's rank, if another", {0, kLargestWidth});
  if (rank == 0) return std::nullopt;
  const auto add = [&](std::string_view factor, ParameterSpec spec) {
    spec.name = absl::StrCat(setup.prefix, ".", name, "_lora_", factor);
    spec.format = common.format;
    spec.per_expert = setup.routed;
    spec.adapter = true;
    return Linear{
        setup.parameters.Add(setup.backend.NewMatrix(std::move(spec)))};
  };
  const Linear a = add(
      "a",
      {.shape = {setup.count, rank, shape.inputs},
       .initial_deviation = 1 / std::sqrt(static_cast<float>(shape.inputs))});
  const Linear b = add(
      "b", {.shape = {setup.count, shape.outputs * (shape.gated ? 2 : 1), rank},
            .gated = shape.gated});
  return Adapter(setup.backend, a, b);
}

AdapterOptions AdapterOptions::Read(Options& options) {
  const std::string formats[] = {"f32", "bf16"};
  return {options.Int("lora_rank", 0,
                      "rank of each matrix's adapter, which freezes the rest",
                      {0, kLargestWidth}),
          Format::Of(options.Index("lora_format", formats, 0,
                                   "the adapters' format") == 0
                         ? Scalar::kF32
                         : Scalar::kBF16)};
}

absl::StatusOr<ConstTensor> Adapter::Narrow(Context& context, const Plan& plan,
                                            ConstTensor x,
                                            SavedTensors* saved) const {
  const Tensor narrow =
      saved == nullptr
          ? context.scratch().AllocateTensor(type(), plan.rows(), rank())
          : saved->Add(&a_, type(), plan.rows(), rank());
  MOE_RETURN_IF_ERROR(
      backend_->Project(context, plan, x, a_, kIdentity, narrow, {}));
  return narrow;
}

ConstTensor Adapter::Weighted(Context& context, const Plan& plan,
                              ConstTensor rows) const {
  Plan by_row = plan.RowsAsTokens(context.scratch());
  by_row.weights = plan.weights;
  const Tensor weighted =
      context.scratch().AllocateTensor(type(), rows.rows, rows.cols);
  GatherRows(context, by_row, rows, weighted);
  return weighted;
}

absl::StatusOr<ConstTensor> Adapter::Project(Context& context, const Plan& plan,
                                             ConstTensor x,
                                             SavedTensors* saved) const {
  MOE_ASSIGN_OR_RETURN(const ConstTensor narrow,
                       Narrow(context, plan, x, saved));
  const Tensor addend = context.scratch().AllocateTensor(
      type(), plan.rows(), backend_->PreActivationWidth(b_.weight->spec()));
  MOE_RETURN_IF_ERROR(backend_->Project(context,
                                        plan.RowsAsTokens(context.scratch()),
                                        narrow, b_, kIdentity, {}, addend));
  return addend;
}

absl::Status Adapter::ProjectBackward(Context& context, const Plan& plan,
                                      ConstTensor x, const SavedTensors& saved,
                                      ConstTensor grad_pre, Tensor grad_x,
                                      Gradients& gradients) const {
  const Arena::Scope scope(context.scratch());
  const Tensor grad_narrow = ScratchZeros(context, plan.rows(), rank());
  MOE_RETURN_IF_ERROR(backend_->ProjectBackward(
      context, plan.RowsAsTokens(context.scratch()), saved.Get(&a_), b_,
      grad_pre, grad_narrow, gradients));
  return backend_->ProjectBackward(context, plan, x, a_, grad_narrow, grad_x,
                                   gradients);
}

absl::Status Adapter::ProjectAndSum(Context& context, const Plan& plan,
                                    ConstTensor hidden, Tensor y,
                                    SavedTensors* saved) const {
  const Arena::Scope scope(context.scratch());
  MOE_ASSIGN_OR_RETURN(
      const ConstTensor narrow,
      Narrow(context, plan.RowsAsTokens(context.scratch()), hidden, saved));
  return backend_->ProjectAndSum(context, plan, narrow, b_, y);
}

// The addend must be unweighted, so the rows' weights go on the narrow tensors.
absl::StatusOr<ConstTensor> Adapter::ProjectAndSumBackward(
    Context& context, const Plan& plan, ConstTensor hidden,
    const SavedTensors& saved, ConstTensor grad_y, Gradients& gradients) const {
  const Tensor addend = ScratchZeros(context, plan.rows(), hidden.cols);
  const Arena::Scope scope(context.scratch());
  const Tensor grad_narrow =
      context.scratch().AllocateTensor(type(), plan.rows(), rank());
  MOE_RETURN_IF_ERROR(backend_->ProjectAndSumBackward(
      context, plan.Unweighted(), Weighted(context, plan, saved.Get(&a_)),
      kIdentity, /*gated=*/false, b_, grad_y, grad_narrow, {}, gradients));
  const Plan by_row = plan.RowsAsTokens(context.scratch());
  MOE_RETURN_IF_ERROR(backend_->ProjectBackward(
      context, by_row, hidden, a_, Weighted(context, plan, grad_narrow), {},
      gradients));
  Gradients none;
  MOE_RETURN_IF_ERROR(backend_->ProjectBackward(context, by_row, hidden, a_,
                                                grad_narrow, addend, none));
  return addend;
}

}  // namespace moe

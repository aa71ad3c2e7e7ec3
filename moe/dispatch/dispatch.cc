#include "moe/dispatch/dispatch.h"

#include <cstdint>
#include <memory>
#include <span>
#include <utility>

#include "moe/base/status.h"
#include "moe/device/rows.h"
#include "moe/device/transfer.h"
#include "moe/dispatch/dispatch_plan.h"
#include "moe/dispatch/exchange.h"

namespace moe {
namespace {

// Gives back the scratch memory of both sides.
struct PassScope {
  explicit PassScope(Context& context)
      : host(context.host().scratch()), own(context.scratch()) {}

  Arena::Scope host;
  Arena::Scope own;
};

Tensor NewSums(Context& context, int64_t rows, int64_t cols) {
  return FillWithZeros(context,
                       NewRows(context.scratch(), DType::kF32, rows, cols));
}

class Dispatch final : public Expert {
 public:
  Dispatch(std::unique_ptr<Expert> inner, const Partition& partition)
      : inner_(std::move(inner)),
        partition_(partition),
        each_row_(partition.parallelism.combine == Combine::kRows) {}

  bool RunsOnDevices() const override { return inner_->RunsOnDevices(); }

  absl::Status Forward(Context& context, const Plan& plan, ConstTensor x,
                       Tensor y, SavedTensors* saved) const override {
    const PassScope scope(context);
    MOE_ASSIGN_OR_RETURN(const DispatchPlan dispatch,
                         Agree(context, plan, x.rows, {x.type}));
    MOE_ASSIGN_OR_RETURN(
        const Tensor inputs,
        DispatchRows(context, dispatch, x,
                     saved != nullptr ? saved->arena() : context.scratch()));
    if (saved != nullptr) {
      const SavedPass pass = {inputs, dispatch.pass_id};
      const Tensor kept = saved->Add(this, DType::kF32, 1, sizeof pass / 4);
      context.stream()->Copy(&pass, kept.data, sizeof pass);
    }
    const Plan own = OwnPlan(context, dispatch, inputs.rows);
    const Tensor outputs = NewSums(context, inputs.rows, x.cols);
    // A row that is returned by itself is weighed at home, since one process
    // rounds that product and its addition together.
    MOE_RETURN_IF_ERROR(inner_->Forward(
        context, each_row_ ? own.Unweighted() : own, inputs, outputs, saved));
    return CombineRows(context, dispatch, outputs,
                       each_row_ ? plan : plan.Unweighted(), y);
  }

  absl::Status Backward(Context& context, const Plan& plan, ConstTensor x,
                        const SavedTensors& saved, ConstTensor grad_y,
                        Tensor grad_x, std::span<float> grad_weights,
                        Gradients& gradients) const override {
    const PassScope scope(context);
    SavedPass pass;
    context.stream()->Copy(saved.Get(this).data, &pass, sizeof pass);
    // Agreeing again costs little beside the rows, and checks the ranks.
    MOE_ASSIGN_OR_RETURN(const DispatchPlan dispatch,
                         Agree(context, plan, x.rows,
                               {grad_y.type, pass.pass_id, grad_x.present(),
                                !grad_weights.empty()}));
    const PassOptions& wanted = dispatch.options;
    MOE_ASSIGN_OR_RETURN(
        const Tensor grad_outputs,
        DispatchRows(context, dispatch, grad_y, context.scratch()));
    const Tensor grad_inputs = wanted.input_gradient
                                   ? NewSums(context, grad_outputs.rows, x.cols)
                                   : Tensor();
    const auto grad_own_weights = context.scratch().Allocate<float>(
        wanted.weight_gradient ? dispatch.plan.rows() : 0);
    MOE_RETURN_IF_ERROR(inner_->Backward(
        context, OwnPlan(context, dispatch, grad_outputs.rows), pass.inputs,
        saved, grad_outputs, grad_inputs, grad_own_weights, gradients));
    if (wanted.input_gradient) {
      MOE_RETURN_IF_ERROR(CombineRows(context, dispatch, grad_inputs,
                                      plan.Unweighted(), grad_x));
    }
    if (!wanted.weight_gradient) return absl::OkStatus();
    return CombineWeightGradients(context, dispatch, grad_own_weights,
                                  grad_weights);
  }

 private:
  // What a backward pass needs of its forward pass.
  struct SavedPass {
    ConstTensor inputs;
    int64_t pass_id;
  };

  absl::StatusOr<DispatchPlan> Agree(Context& context, const Plan& plan,
                                     int64_t tokens,
                                     PassOptions options) const {
    if (context.Capturing()) {
      return absl::FailedPreconditionError(
          "a layer on ranks waits for its counts, so no graph can record it");
    }
    return DispatchPlan::Agree(partition_, DownloadPlan(context, plan), tokens,
                               options, context.host().scratch());
  }

  // If each row is to be returned, every assignment is a token of its own.
  Plan OwnPlan(Context& context, const DispatchPlan& dispatch,
               int64_t tokens) const {
    Plan plan = dispatch.plan;
    if (each_row_) plan.tokens = dispatch.assignment_of_own_row;
    return UploadPlan(context, plan, tokens);
  }

  // Returns a row for each token of OwnPlan, in memory from `keep`.
  absl::StatusOr<Tensor> DispatchRows(Context& context,
                                      const DispatchPlan& dispatch,
                                      ConstTensor rows, Arena& keep) const {
    Arena& scratch = context.scratch();
    MOE_ASSIGN_OR_RETURN(
        const Tensor arrived,
        ExchangeRows(
            context, partition_.ranks(), {"sending rows"}, dispatch.rows,
            PickRows(context, rows, dispatch.token_of_sent_row, scratch),
            each_row_ ? scratch : keep));
    if (!each_row_) return arrived;
    return PickRows(context, arrived, dispatch.received_row_of_assignment,
                    keep);
  }

  // Adds `results`, one for each token of OwnPlan, to the `sums` of the tokens
  // that they came from. `sums` is absent on a rank that does not want them.
  absl::Status CombineRows(Context& context, const DispatchPlan& dispatch,
                           ConstTensor results, const Plan& plan,
                           Tensor sums) const {
    MOE_ASSIGN_OR_RETURN(
        const Tensor returned,
        ExchangeRows(
            context, partition_.ranks(), {"returning rows"},
            (each_row_ ? dispatch.assignments : dispatch.rows).Reversed(),
            results, context.scratch()));
    if (!sums.present() || returned.rows == 0) return absl::OkStatus();
    if (each_row_) {
      SumRows(context, plan,
              PickRows(context, returned, dispatch.assignment_of_plan_row,
                       context.scratch()),
              By::kRow, sums);
    } else {
      const int64_t offsets[] = {0, returned.rows};
      SumRows(
          context,
          UploadPlan(context, {offsets, dispatch.token_of_sent_row}, sums.rows),
          returned, By::kRow, sums);
    }
    return absl::OkStatus();
  }

  // They are few, so they go by the host.
  absl::Status CombineWeightGradients(Context& context,
                                      const DispatchPlan& dispatch,
                                      std::span<const float> by_own_row,
                                      std::span<float> by_plan_row) const {
    Context& host = context.host();
    Arena& scratch = host.scratch();
    const ConstTensor column(Download(context, by_own_row, scratch).data(),
                             std::ssize(by_own_row), 1);
    MOE_ASSIGN_OR_RETURN(
        const Tensor returned,
        ExchangeRows(
            host, partition_.ranks(), {"returning the weights' gradients"},
            dispatch.assignments.Reversed(),
            PickRows(host, column, dispatch.own_row_of_assignment, scratch),
            scratch));
    if (by_plan_row.empty()) return absl::OkStatus();
    context.stream()->Copy(
        PickRows(host, returned, dispatch.assignment_of_plan_row, scratch).data,
        by_plan_row.data(), returned.rows * SizeOf(DType::kF32));
    return absl::OkStatus();
  }

  std::unique_ptr<Expert> inner_;
  const Partition& partition_;
  bool each_row_;
};

}  // namespace

std::unique_ptr<Expert> WithDispatch(std::unique_ptr<Expert> inner,
                                     const Partition& partition) {
  return std::make_unique<Dispatch>(std::move(inner), partition);
}

}  // namespace moe

#include "moe/parallel/dispatch.h"

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <span>
#include <utility>

#include "moe/base/status.h"
#include "moe/expert_options/rows.h"
#include "moe/parallel/itinerary.h"

namespace moe {
namespace {

// With no gaps between the rows, as a parcel needs them.
Tensor NewRows(Arena& arena, DType type, int64_t rows, int64_t cols) {
  return {arena.Allocate<std::byte>(rows * cols * SizeOf(type)).data(), type,
          rows, cols, cols};
}

Tensor NewSums(Context& context, int64_t rows, int64_t cols) {
  return Zeroed(context, NewRows(context.scratch(), DType::kF32, rows, cols));
}

void Gather(Context& context, Picked<ConstTensor> from, Tensor to) {
  context.ForRanges(to.rows, to.cols, [&](int64_t begin, int64_t end, int) {
    for (int64_t i = begin; i < end; ++i)
      std::memcpy(to.At(i), from.At(i), to.cols * SizeOf(to.type));
  });
}

Tensor Gathered(Context& context, ConstTensor from,
                std::span<const int32_t> rows) {
  const Tensor to =
      NewRows(context.scratch(), from.type, std::ssize(rows), from.cols);
  Gather(context, {from, rows}, to);
  return to;
}

Tensor AsColumn(std::span<float> values) {
  return {values.data(), std::ssize(values), 1};
}

class Dispatch final : public Expert {
 public:
  Dispatch(std::unique_ptr<Expert> inner, const Partition& partition,
           bool weighs_output)
      : inner_(std::move(inner)),
        partition_(partition),
        each_row_(partition.parallelism.combine == Combine::kRows),
        weighs_at_home_(each_row_ && weighs_output) {}

  absl::Status Forward(Context& context, const Plan& plan, ConstTensor x,
                       Tensor y, SavedTensors* saved) const override {
    Arena& scratch = context.scratch();
    const Arena::Scope scope(scratch);
    MOE_ASSIGN_OR_RETURN(
        const Itinerary itinerary,
        Itinerary::Agree(partition_, plan, x.rows, {x.type}, scratch));
    MOE_ASSIGN_OR_RETURN(const Tensor inputs,
                         SendOut(context, itinerary, x,
                                 saved != nullptr ? saved->arena() : scratch));
    if (saved != nullptr) {
      const Visit visit = {inputs, itinerary.occasion};
      std::memcpy(saved->Add(this, DType::kF32, 1, sizeof visit / 4).data,
                  &visit, sizeof visit);
    }
    Plan own = OwnPlan(itinerary);
    // One process rounds a product and its addition once, together.
    if (weighs_at_home_) own.weights = {};
    const Tensor outputs = NewSums(context, inputs.rows, x.cols);
    MOE_RETURN_IF_ERROR(inner_->Forward(context, own, inputs, outputs, saved));
    return BringHome(context, itinerary, outputs, plan,
                     weighs_at_home_ ? plan.weights : std::span<const float>(),
                     y);
  }

  absl::Status Backward(Context& context, const Plan& plan, ConstTensor x,
                        const SavedTensors& saved, ConstTensor grad_y,
                        Tensor grad_x, std::span<float> grad_weights,
                        Gradients& gradients) const override {
    Arena& scratch = context.scratch();
    const Arena::Scope scope(scratch);
    Visit visit;
    std::memcpy(&visit, saved.Get(this).data, sizeof visit);
    // Agreeing again costs less than a hundredth of what the rows do.
    MOE_ASSIGN_OR_RETURN(
        const Itinerary itinerary,
        Itinerary::Agree(partition_, plan, x.rows,
                         {grad_y.type, visit.occasion, grad_x.present(),
                          !grad_weights.empty()},
                         scratch));
    const Terms& wanted = itinerary.terms;
    MOE_ASSIGN_OR_RETURN(const Tensor grad_outputs,
                         SendOut(context, itinerary, grad_y, scratch));
    const Plan own = OwnPlan(itinerary);
    const Tensor grad_inputs = wanted.input_gradient
                                   ? NewSums(context, visit.inputs.rows, x.cols)
                                   : Tensor();
    const auto grad_own_weights =
        scratch.Allocate<float>(wanted.weight_gradient ? own.rows() : 0);
    MOE_RETURN_IF_ERROR(inner_->Backward(context, own, visit.inputs, saved,
                                         grad_outputs, grad_inputs,
                                         grad_own_weights, gradients));
    if (wanted.input_gradient) {
      MOE_RETURN_IF_ERROR(
          BringHome(context, itinerary, grad_inputs, plan, {}, grad_x));
    }
    if (!wanted.weight_gradient) return absl::OkStatus();
    MOE_ASSIGN_OR_RETURN(const Tensor returned,
                         Move(context, {"returning the weights' gradients"},
                              itinerary.tickets.Reversed(),
                              Gathered(context, AsColumn(grad_own_weights),
                                       itinerary.own_row_of_ticket),
                              scratch));
    Gather(context, {returned, itinerary.ticket_of_plan_row},
           AsColumn(grad_weights));
    return absl::OkStatus();
  }

 private:
  // What a backward pass needs of its forward pass.
  struct Visit {
    ConstTensor inputs;
    int64_t occasion;
  };

  // If each row is to be returned, every ticket is a token of its own.
  Plan OwnPlan(const Itinerary& itinerary) const {
    Plan plan = itinerary.plan;
    if (each_row_) plan.tokens = itinerary.ticket_of_own_row;
    return plan;
  }

  // Returns the rows that arrive, in memory from `arena`.
  absl::StatusOr<Tensor> Move(Context& /*context*/, Purpose purpose,
                              const Traffic& traffic, ConstTensor rows,
                              Arena& arena) const {
    const Tensor arrived =
        NewRows(arena, rows.type, traffic.total_received(), rows.cols);
    MOE_RETURN_IF_ERROR(partition_.ranks().Exchange(
        purpose, {rows.data, traffic.sent, arrived.data, traffic.received,
                  rows.cols * SizeOf(rows.type)}));
    return arrived;
  }

  // Returns a row for each token of OwnPlan, in memory from `keep`.
  absl::StatusOr<Tensor> SendOut(Context& context, const Itinerary& itinerary,
                                 ConstTensor rows, Arena& keep) const {
    MOE_ASSIGN_OR_RETURN(
        const Tensor arrived,
        Move(context, {"sending rows"}, itinerary.rows,
             Gathered(context, rows, itinerary.token_of_sent_row),
             each_row_ ? context.scratch() : keep));
    if (!each_row_) return arrived;
    const Tensor copies =
        NewRows(keep, rows.type, itinerary.plan.rows(), rows.cols);
    Gather(context, {arrived, itinerary.received_row_of_ticket}, copies);
    return copies;
  }

  // Adds `results`, one for each token of OwnPlan, to the `sums` of the tokens
  // that they came from. `sums` may be absent on a rank that does not want
  // them.
  absl::Status BringHome(Context& context, const Itinerary& itinerary,
                         ConstTensor results, const Plan& plan,
                         std::span<const float> weights, Tensor sums) const {
    MOE_ASSIGN_OR_RETURN(
        const Tensor returned,
        Move(context, {"returning rows"},
             (each_row_ ? itinerary.tickets : itinerary.rows).Reversed(),
             results, context.scratch()));
    if (!sums.present()) return absl::OkStatus();
    if (each_row_) {
      AddRows(context, returned.rows, {returned, itinerary.ticket_of_plan_row},
              weights, {sums, plan.tokens});
    } else {
      AddRows(context, returned.rows, {returned}, {},
              {sums, itinerary.token_of_sent_row});
    }
    return absl::OkStatus();
  }

  std::unique_ptr<Expert> inner_;
  const Partition& partition_;
  bool each_row_;
  bool weighs_at_home_;
};

}  // namespace

std::unique_ptr<Expert> WithDispatch(std::unique_ptr<Expert> inner,
                                     const Partition& partition,
                                     bool weighs_output) {
  return std::make_unique<Dispatch>(std::move(inner), partition, weighs_output);
}

}  // namespace moe

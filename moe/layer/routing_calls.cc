// The calls of MoELayer that concern its router alone.

#include <algorithm>
#include <cstdint>
#include <span>

#include "moe/base/status.h"
#include "moe/device/transfer.h"
#include "moe/layer/branch.h"
#include "moe/layer/call.h"
#include "moe/layer/checks.h"
#include "moe/layer/layer.h"
#include "moe/routing/gate_math.h"

namespace moe {
namespace {

constexpr const char* kRouterPrefix = "router.";

}  // namespace

const Router& MoELayer::router() const { return routed_->router()->router(); }

Batch MoELayer::WithResidency(Batch batch, Arena& arena) const {
  if (!router().traits().reads_residency || !batch.resident.empty())
    return batch;
  // An identity, or an expert of another rank, is not read from a file here.
  const auto resident = arena.Allocate<uint8_t>(routing_choices());
  std::ranges::fill(resident, 1);
  for (int64_t i = 0; i < parameters_.size(); ++i) {
    const ParameterSpec& spec = parameters_[i].spec();
    if (!spec.per_expert || spec.shape.size() < 3) continue;
    for (int64_t group = 0; group < spec.groups(); ++group) {
      if (!parameters_[i].Resident(group))
        resident[spec.held.empty() ? group : spec.held[group]] = 0;
    }
  }
  batch.resident = resident;
  return batch;
}

absl::Status MoELayer::Route(Context& context, const Batch& batch, Cache& cache,
                             ConstTensor logits) const {
  MOE_RETURN_IF_ERROR(CheckValues(kRouterPrefix));
  return Guarded(context, [&](Context& side) {
    if (logits.present()) {
      MOE_RETURN_IF_ERROR(
          CheckFloats("the logits", logits, batch.x.rows, routing_choices()));
      // They may be a view of this very cache, which Admit empties.
      logits = Padding(logits.rows, {}, side.host().scratch())
                   .CopyRealRows(side, logits, side.scratch());
    }
    MOE_ASSIGN_OR_RETURN(Call call, Admit(side, batch, &cache));
    if (logits.present())
      logits = call.padding.CopyRealRows(side, logits, call.keep.work);
    MOE_ASSIGN_OR_RETURN(
        call.routed.router,
        routed_->router()->Forward(side, call.batch, call.keep, logits));
    StoreState(call.routed.router, batch.next_router_state);
    Record(call, Cache::Pass::kRouter, &cache);
    return absl::OkStatus();
  });
}

absl::StatusOr<Routing> MoELayer::RouteLogits(Context& context,
                                              const Batch& batch,
                                              ConstTensor logits,
                                              Arena& keep) const {
  MOE_RETURN_IF_ERROR(CheckValues(kRouterPrefix));
  return CatchFailures([&]() -> absl::StatusOr<Routing> {
    Context& host = context.host();
    const int64_t tokens = logits.rows;
    MOE_RETURN_IF_ERROR(
        CheckBatch(batch, tokens, config_, router().traits(), keep));
    MOE_RETURN_IF_ERROR(
        CheckFloats("the logits", logits, tokens, routing_choices()));
    const Padding padding(tokens, batch.mask, keep);
    MOE_ASSIGN_OR_RETURN(
        const RouterRecord record,
        routed_->router()->Forward(
            host, padding.RealBatch(WithResidency(batch, keep), keep),
            {keep, keep}, padding.RealRows(host, logits, keep)));
    StoreState(record, batch.next_router_state);
    if (!record.has_slots()) return padding.WithPadding(record.routing, keep);
    const SlotRouting& slots = record.slots;
    return padding.WithPadding({EvenOffsets(slots.tokens(), slots.slots, keep),
                                slots.experts, slots.weights},
                               keep);
  });
}

absl::StatusOr<OwnedRouting> RouteLogits(Context& context,
                                         const RouterConfig& router,
                                         ConstTensor logits,
                                         const Batch& batch) {
  LayerConfig config;
  config.d_model = 1;
  config.router = router;
  config.experts.count = logits.cols;
  config.experts.hidden = 1;
  MOE_ASSIGN_OR_RETURN(const MoELayer layer, MoELayer::Create(context, config));
  const Arena::Scope scope(context.scratch());
  MOE_ASSIGN_OR_RETURN(
      const Routing routing,
      layer.RouteLogits(context, batch, logits, context.scratch()));
  return OwnedRouting(routing);
}

absl::Status MoELayer::BackwardRoute(Context& context, const Cache& cache,
                                     std::span<const float> grad_weights,
                                     Tensor grad_x, Tensor grad_given_logits,
                                     Gradients& gradients,
                                     ConstTensor grad_logits,
                                     float router_loss_weight) const {
  return Together(context, &gradients, kRouterPrefix, [&](Context& side) {
    MOE_RETURN_IF_ERROR(
        CheckBackward(cache, Cache::Pass::kRouter, {}, grad_x, grad_logits));
    const RouterRecord& record = cache.routed_.router;
    const size_t assignments = record.has_slots()
                                   ? record.slots.experts.size()
                                   : record.routing.experts.size();
    MOE_RETURN_IF_ERROR(CheckWeightGradients(grad_weights.size(), assignments));
    const Padding& padding = cache.padding_;
    if (grad_given_logits.present()) {
      MOE_RETURN_IF_ERROR(CheckFloats("the given logits' gradient",
                                      grad_given_logits, padding.tokens(),
                                      routing_choices()));
    }
    const auto zeros_for = [&](Tensor result) {
      return ScratchZeros(side, padding.real_tokens(), result.cols);
    };
    const RouterBackward flow = {
        Upload(side, grad_weights, side.scratch()), grad_logits,
        router_loss_weight, zeros_for(grad_x), zeros_for(grad_given_logits)};
    MOE_RETURN_IF_ERROR(routed_->router()->Backward(side, cache.real_batch_,
                                                    record, flow, gradients));
    padding.StoreAccumulator(side, flow.grad_x, grad_x);
    padding.StoreAccumulator(side, flow.grad_given_logits, grad_given_logits);
    return absl::OkStatus();
  });
}

absl::StatusOr<double> MoELayer::RouterLoss(Context& context,
                                            const Cache& cache) const {
  const RouterStage& router = *routed_->router();
  if (!router.HasLoss(cache.real_batch_)) return 0.0;
  MOE_RETURN_IF_ERROR(CheckOwnCache(cache));
  return CatchFailures([&] {
    return router.Loss(context.host(), cache.real_batch_, cache.routed_.router,
                       nullptr);
  });
}

absl::Status MoELayer::UpdateRouter(std::span<const int64_t> load,
                                    int64_t tokens,
                                    std::span<const int64_t> observed) {
  return routed_->router()->Update(load, tokens, observed);
}

}  // namespace moe

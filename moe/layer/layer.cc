#include "moe/layer/layer.h"

#include <cstdint>
#include <new>
#include <span>
#include <string_view>

#include "moe/base/memory.h"
#include "moe/base/status.h"
#include "moe/device/transfer.h"
#include "moe/layer/branch.h"
#include "moe/layer/call.h"
#include "moe/layer/checks.h"
#include "moe/layer/on_ranks.h"
#include "moe/layer/padding.h"

namespace moe {
namespace {

// From either side to the context's.
SlotRouting CopySlots(Context& context, const SlotRouting& routing,
                      Arena& arena) {
  const auto copy = [&]<typename T>(std::span<const T> values) {
    const std::span<T> to = arena.Allocate<T>(std::ssize(values));
    context.stream()->Copy(values.data(), to.data(), values.size_bytes());
    return to;
  };
  return {routing.slots, copy(routing.experts), copy(routing.weights)};
}

// The narrowest in which both can sum. `shared` may be null.
DType SumType(const Branch& routed, const Branch* shared = nullptr) {
  const DType type = routed.experts().SumType();
  return shared == nullptr || shared->experts().SumType() == type ? type
                                                                  : DType::kF32;
}

}  // namespace

absl::Status MoELayer::CheckValues(std::string_view prefix) const {
  for (int64_t i = 0; i < parameters_.size(); ++i) {
    const std::string_view name = parameters_[i].spec().name;
    if (!parameters_[i].has_values() && name.starts_with(prefix))
      return absl::FailedPreconditionError(
          absl::StrCat(name, " has no values"));
  }
  return absl::OkStatus();
}

absl::Status MoELayer::Guarded(
    Context& context, absl::FunctionRef<absl::Status(Context&)> body) const {
  return CatchFailures([&] {
    Context& work = context.On(device_);
    work.scratch().set_capturing(work.Capturing());
    try {
      const Arena::Scope host_scope(work.host().scratch());
      const Arena::Scope work_scope(work.scratch());
      return body(work);
    } catch (const std::bad_alloc&) {
      return OutOfMemory("the batch, with any gradients,");
    }
  });
}

absl::Status MoELayer::Together(
    Context& context, Gradients* gradients, std::string_view needed,
    absl::FunctionRef<absl::Status(Context&)> body) const {
  MOE_RETURN_IF_ERROR(RunOnRanks(context.host(), parameters_, gradients, [&] {
    MOE_RETURN_IF_ERROR(CheckValues(needed));
    return Guarded(context, [&](Context& side) {
      if (gradients != nullptr && side.Capturing())
        MOE_RETURN_IF_ERROR(gradients->CheckCapturable());
      return body(side);
    });
  }));
  return CatchFailures([&] {
    if (gradients != nullptr) gradients->Settle();
    return absl::OkStatus();
  });
}

absl::StatusOr<MoELayer::Call> MoELayer::Admit(Context& context,
                                               const Batch& batch,
                                               Cache* cache) const {
  Arena& scratch = context.host().scratch();
  MOE_RETURN_IF_ERROR(CheckInMainMemory(context, batch));
  MOE_RETURN_IF_ERROR(
      CheckBatch(batch, batch.x.rows, config_, router().traits(), scratch));
  MOE_RETURN_IF_ERROR(
      CheckShape("the input", batch.x, batch.x.rows, config_.d_model));
  Padding padding(batch.x.rows, batch.mask, scratch);
  // The batch may be a view of this very cache, so it is copied out first.
  Batch real = padding.RealBatch(WithResidency(batch, scratch), scratch);
  ConstTensor x = batch.x;
  if (cache == nullptr) {
    real.x = padding.RealRows(context, x, context.scratch());
    return Call{{scratch, context.scratch()}, nullptr, padding, real};
  }
  if (x.data == cache->real_batch_.x.data) {
    x = Padding(x.rows, {}, scratch)
            .CopyRealRows(context, x, context.scratch());
  }
  cache->Clear(device_, context.Capturing());
  const RecordMemory keep = cache->memory();
  padding = Padding(x.rows, batch.mask, keep.host);
  real =
      Padding(padding.real_tokens(), {}, keep.host).RealBatch(real, keep.host);
  const bool saves = cache->keep_ == Cache::Keep::kActivations;
  real.x = saves ? padding.CopyRealRows(context, x, keep.work)
                 : padding.RealRows(context, x, context.scratch());
  return Call{keep, saves ? &cache->saved_ : nullptr, padding, real};
}

void MoELayer::Record(const Call& call, Cache::Pass pass, Cache* cache) const {
  if (cache == nullptr) return;
  if (const RouterRecord& router = call.routed.router; !router.has_slots()) {
    cache->routing_ = call.padding.WithPadding(router.routing, call.keep.host);
    cache->choices_ = call.padding.WithPadding(router.choices, call.keep.host);
    cache->logits_ = router.logits;
  }
  cache->pass_ = call.saved != nullptr ? pass : Cache::Pass::kNone;
  cache->layer_id_ = id_;
  cache->experts_ = routing_choices();
  cache->weights_version_ = parameters_.Version();
  cache->padding_ = call.padding;
  cache->real_batch_ = call.batch;
  if (call.saved == nullptr) cache->real_batch_.x = {};
  cache->routed_ = call.routed;
  cache->shared_ = call.shared;
}

absl::Status MoELayer::Forward(Context& context, const Batch& batch, Tensor y,
                               Cache* cache) const {
  return Together(context, nullptr, "", [&](Context& side) {
    MOE_ASSIGN_OR_RETURN(Call call, Admit(side, batch, cache));
    MOE_RETURN_IF_ERROR(
        CheckShape("the output", y, call.padding.tokens(), config_.d_model));
    const Tensor sum = call.padding.NewAccumulator(
        side, y, call.batch.x, SumType(*routed_, shared_.get()));
    MOE_ASSIGN_OR_RETURN(call.routed, routed_->Forward(side, call.batch, sum,
                                                       call.keep, call.saved));
    if (shared_) {
      MOE_ASSIGN_OR_RETURN(call.shared,
                           shared_->Forward(side, {.x = call.batch.x}, sum,
                                            call.keep, call.saved));
    }
    call.padding.StoreAccumulator(side, sum, y);
    StoreState(call.routed.router, batch.next_router_state);
    Record(call, Cache::Pass::kLayer, cache);
    return absl::OkStatus();
  });
}

absl::Status MoELayer::RunExperts(Context& context, ConstTensor x,
                                  const Routing& routing, Tensor y,
                                  Cache* cache) const {
  return Together(context, nullptr, "", [&](Context& side) {
    Arena& scratch = side.host().scratch();
    MOE_RETURN_IF_ERROR(CheckInMainMemory(side, {.replay = &routing}));
    MOE_RETURN_IF_ERROR(routing.Check(x.rows, routing_choices(), scratch));
    if (routing.weights.size() != routing.experts.size()) {
      return Invalid("the routing has ", routing.weights.size(),
                     " weights for ", routing.experts.size(), " assignments");
    }
    // The routing may be a view of this very cache, which Admit empties.
    const std::span<const float> weights = CopyOf(routing.weights, scratch);
    MOE_ASSIGN_OR_RETURN(Call call,
                         Admit(side, {.x = x, .replay = &routing}, cache));
    call.routed.router.routing = *call.batch.replay;
    call.routed.router.routing.weights = CopyOf(weights, call.keep.host);
    call.routed.router.choices = call.routed.router.routing;
    return FinishExperts(side, call, y, cache);
  });
}

absl::Status MoELayer::RunExperts(Context& context, ConstTensor x,
                                  const SlotRouting& routing, Tensor y,
                                  Cache* cache) const {
  return Together(context, nullptr, "", [&](Context& side) {
    MOE_RETURN_IF_ERROR(CheckSlotRouting(routing, x.rows));
    // The routing may be a view of this very cache, which Admit empties.
    const SlotRouting held =
        cache != nullptr
            ? CopySlots(side, routing, side.scratch())
            : SlotRouting{routing.slots,
                          Upload(side, routing.experts, side.scratch()),
                          Upload(side, routing.weights, side.scratch())};
    MOE_ASSIGN_OR_RETURN(Call call, Admit(side, {.x = x}, cache));
    call.routed.router.slots =
        cache == nullptr ? held : CopySlots(side, held, call.keep.work);
    return FinishExperts(side, call, y, cache);
  });
}

absl::Status MoELayer::FinishExperts(Context& context, Call& call, Tensor y,
                                     Cache* cache) const {
  MOE_RETURN_IF_ERROR(
      CheckShape("the output", y, call.padding.tokens(), config_.d_model));
  call.routed.plan = routed_->PlanOf(context, call.routed.router, call.keep);
  const Tensor sum =
      call.padding.NewAccumulator(context, y, call.batch.x, SumType(*routed_));
  MOE_RETURN_IF_ERROR(routed_->experts().Forward(
      context, call.routed.plan, call.batch.x, sum, call.saved));
  call.padding.StoreAccumulator(context, sum, y);
  Record(call, Cache::Pass::kExperts, cache);
  return absl::OkStatus();
}

absl::Status MoELayer::CheckOwnCache(const Cache& cache) const {
  if (cache.layer_id_ == id_) return absl::OkStatus();
  return absl::FailedPreconditionError("the cache is from another layer");
}

absl::Status MoELayer::CheckBackward(const Cache& cache, Cache::Pass pass,
                                     ConstTensor grad_y, Tensor grad_x,
                                     ConstTensor grad_logits) const {
  if (cache.pass_ != pass) {
    return absl::FailedPreconditionError(absl::StrCat(
        pass == Cache::Pass::kLayer ? "Backward needs a cache in which Forward"
        : pass == Cache::Pass::kRouter
            ? "BackwardRoute needs a cache in which Route"
            : "BackwardExperts needs a cache in which RunExperts",
        " kept its activations"));
  }
  MOE_RETURN_IF_ERROR(CheckOwnCache(cache));
  if (cache.weights_version_ != parameters_.Version()) {
    return absl::FailedPreconditionError(
        "the weights have changed since the cache was filled");
  }
  const int64_t tokens = cache.padding_.tokens();
  if (pass != Cache::Pass::kRouter) {
    MOE_RETURN_IF_ERROR(
        CheckShape("the output's gradient", grad_y, tokens, config_.d_model));
  }
  if (grad_logits.present()) {
    MOE_RETURN_IF_ERROR(CheckFloats("the logits' gradient", grad_logits,
                                    cache.real_tokens(), routing_choices()));
  }
  if (!grad_x.present()) return absl::OkStatus();
  return CheckShape("the input's gradient", grad_x, tokens, config_.d_model);
}

absl::Status MoELayer::Backward(Context& context, const Cache& cache,
                                ConstTensor grad_y, Tensor grad_x,
                                Gradients& gradients, ConstTensor grad_logits,
                                float router_loss_weight) const {
  return Together(context, &gradients, "", [&](Context& side) {
    MOE_RETURN_IF_ERROR(
        CheckBackward(cache, Cache::Pass::kLayer, grad_y, grad_x, grad_logits));
    const Batch& batch = cache.real_batch_;
    const ConstTensor real_grad_y =
        cache.padding_.RealRows(side, grad_y, side.scratch());
    const Tensor sum = cache.padding_.NewAccumulator(
        side, grad_x, real_grad_y, SumType(*routed_, shared_.get()));
    MOE_RETURN_IF_ERROR(routed_->Backward(side, batch, cache.routed_,
                                          cache.saved_, real_grad_y,
                                          {.grad_logits = grad_logits,
                                           .loss_weight = router_loss_weight,
                                           .grad_x = sum},
                                          gradients));
    if (shared_) {
      MOE_RETURN_IF_ERROR(shared_->Backward(side, {.x = batch.x}, cache.shared_,
                                            cache.saved_, real_grad_y,
                                            {.grad_x = sum}, gradients));
    }
    cache.padding_.StoreAccumulator(side, sum, grad_x);
    return absl::OkStatus();
  });
}

absl::Status MoELayer::BackwardExperts(Context& context, const Cache& cache,
                                       ConstTensor grad_y, Tensor grad_x,
                                       std::span<float> grad_weights,
                                       Gradients& gradients) const {
  return Together(context, &gradients, "", [&](Context& side) {
    MOE_RETURN_IF_ERROR(
        CheckBackward(cache, Cache::Pass::kExperts, grad_y, grad_x));
    const Plan& plan = cache.routed_.plan;
    const size_t assignments = plan.row_of_assignment.size();
    if (!grad_weights.empty())
      MOE_RETURN_IF_ERROR(
          CheckWeightGradients(grad_weights.size(), assignments));
    const Tensor wanted(grad_weights.data(), 1, std::ssize(grad_weights));
    const bool direct = !wanted.present() || Reaches(side, wanted.data);
    const std::span<float> found =
        direct ? grad_weights : side.scratch().Allocate<float>(wanted.cols);
    const ConstTensor near_grad_y = Upload(side, grad_y);
    const Tensor sum = cache.padding_.NewAccumulator(side, grad_x, near_grad_y,
                                                     SumType(*routed_));
    MOE_RETURN_IF_ERROR(
        routed_->BackwardExperts(side, cache.real_batch_.x, plan, cache.saved_,
                                 near_grad_y, sum, found, gradients));
    if (!direct) CopyTensor(side, {found.data(), 1, wanted.cols}, wanted);
    cache.padding_.StoreAccumulator(side, sum, grad_x);
    return absl::OkStatus();
  });
}

}  // namespace moe

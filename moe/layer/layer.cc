#include "moe/layer/layer.h"

#include <algorithm>
#include <cstdint>
#include <new>
#include <span>

#include "moe/base/memory.h"
#include "moe/base/status.h"
#include "moe/device/transfer.h"
#include "moe/layer/branch.h"
#include "moe/layer/checks.h"
#include "moe/layer/on_ranks.h"
#include "moe/layer/padding.h"
#include "moe/simd/rows.h"

namespace moe {
namespace {

template <typename T>
std::span<const T> CopyOf(std::span<const T> values, Arena& arena) {
  const std::span<T> copy = arena.Allocate<T>(std::ssize(values));
  std::ranges::copy(values, copy.begin());
  return copy;
}

// From either side to the context's.
SlotRouting CopyOf(Context& context, const SlotRouting& routing, Arena& arena) {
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

// The state of one forward call.
struct MoELayer::Call {
  RecordMemory keep;    // The cache's memory, or else scratch.
  SavedTensors* saved;  // Null unless a backward pass may follow.
  Padding padding;
  Batch batch;  // Of the real tokens.
  BranchRecord routed;
  BranchRecord shared;
};

absl::Status MoELayer::Guarded(
    Context& context, absl::FunctionRef<absl::Status(Context&)> body) const {
  for (int64_t i = 0; i < parameters_.size(); ++i) {
    if (!parameters_[i].has_values()) {
      return absl::FailedPreconditionError(
          absl::StrCat(parameters_[i].spec().name, " has no values"));
    }
  }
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
    Context& context, Gradients* gradients,
    absl::FunctionRef<absl::Status(Context&)> body) const {
  MOE_RETURN_IF_ERROR(RunOnRanks(context.host(), parameters_, gradients, [&] {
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
  MOE_RETURN_IF_ERROR(CheckBatch(batch, config_, scratch));
  Padding padding(batch.x.rows, batch.mask, scratch);
  // The batch may be a view of this very cache, so it is copied out first.
  Batch real = padding.RealBatch(batch, scratch);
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
  return Together(context, nullptr, [&](Context& side) {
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
    Record(call, Cache::Pass::kLayer, cache);
    return absl::OkStatus();
  });
}

absl::Status MoELayer::Route(Context& context, const Batch& batch,
                             Cache& cache) const {
  return Guarded(context, [&](Context& side) {
    MOE_ASSIGN_OR_RETURN(Call call, Admit(side, batch, &cache));
    MOE_ASSIGN_OR_RETURN(call.routed.router, routed_->router()->Forward(
                                                 side, call.batch, call.keep));
    Record(call, Cache::Pass::kNone, &cache);
    return absl::OkStatus();
  });
}

absl::StatusOr<Routing> MoELayer::RouteLogits(Context& context,
                                              const Batch& batch,
                                              ConstTensor logits,
                                              Arena& keep) const {
  return CatchFailures([&] {
    return routed_->router()->Route(context.host(), batch, logits, keep);
  });
}

absl::Status MoELayer::RunExperts(Context& context, ConstTensor x,
                                  const Routing& routing, Tensor y,
                                  Cache* cache) const {
  return Together(context, nullptr, [&](Context& side) {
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
  return Together(context, nullptr, [&](Context& side) {
    MOE_RETURN_IF_ERROR(CheckSlotRouting(routing, x.rows));
    // The routing may be a view of this very cache, which Admit empties.
    const SlotRouting held =
        cache != nullptr
            ? CopyOf(side, routing, side.scratch())
            : SlotRouting{routing.slots,
                          Upload(side, routing.experts, side.scratch()),
                          Upload(side, routing.weights, side.scratch())};
    MOE_ASSIGN_OR_RETURN(Call call, Admit(side, {.x = x}, cache));
    call.routed.router.slots =
        cache == nullptr ? held : CopyOf(side, held, call.keep.work);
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

absl::StatusOr<double> MoELayer::RouterLoss(Context& context,
                                            const Cache& cache) const {
  const RouterStage& router = *routed_->router();
  if (!router.HasLoss(cache.real_batch_)) return 0.0;
  MOE_RETURN_IF_ERROR(CheckOwnCache(cache));
  return CatchFailures([&] {
    return router.Loss(context.host(), cache.routed_.router,
                       RanksOf(partition()), {});
  });
}

absl::StatusOr<ConstTensor> MoELayer::WithRouterLoss(Context& context,
                                                     const Cache& cache,
                                                     ConstTensor grad_logits,
                                                     float weight) const {
  const RouterStage& router = *routed_->router();
  if (!router.HasLoss(cache.real_batch_)) return grad_logits;
  Context& host = context.host();
  const Tensor own = ScratchZeros(host, cache.real_tokens(), routing_choices());
  MOE_RETURN_IF_ERROR(
      router.Loss(host, cache.routed_.router, RanksOf(partition()), own)
          .status());
  const Tensor sum = ScratchZeros(host, own.rows, own.cols);
  if (grad_logits.present()) CopyTensor(context, grad_logits, sum);
  for (int64_t t = 0; t < sum.rows; ++t)
    AddScaled(weight, DType::kF32, own.Row(t), std::span(sum.Row(t), sum.cols));
  return ConstTensor(sum);
}

absl::Status MoELayer::CheckBackward(const Cache& cache, Cache::Pass pass,
                                     ConstTensor grad_y, Tensor grad_x) const {
  if (cache.pass_ != pass) {
    return absl::FailedPreconditionError(
        pass == Cache::Pass::kLayer
            ? "Backward needs a cache in which Forward kept its activations"
            : "BackwardExperts needs a cache in which RunExperts kept its "
              "activations");
  }
  MOE_RETURN_IF_ERROR(CheckOwnCache(cache));
  if (cache.weights_version_ != parameters_.Version()) {
    return absl::FailedPreconditionError(
        "the weights have changed since the cache was filled");
  }
  const int64_t tokens = cache.padding_.tokens();
  MOE_RETURN_IF_ERROR(
      CheckShape("the output's gradient", grad_y, tokens, config_.d_model));
  if (!grad_x.present()) return absl::OkStatus();
  return CheckShape("the input's gradient", grad_x, tokens, config_.d_model);
}

absl::Status MoELayer::Backward(Context& context, const Cache& cache,
                                ConstTensor grad_y, Tensor grad_x,
                                Gradients& gradients, ConstTensor grad_logits,
                                float router_loss_weight) const {
  return Together(context, &gradients, [&](Context& side) {
    MOE_RETURN_IF_ERROR(
        CheckBackward(cache, Cache::Pass::kLayer, grad_y, grad_x));
    if (grad_logits.present()) {
      if (grad_logits.type != DType::kF32)
        return Invalid("the logits' gradient must be f32");
      MOE_RETURN_IF_ERROR(CheckShape("the logits' gradient", grad_logits,
                                     cache.real_tokens(), routing_choices()));
    }
    MOE_ASSIGN_OR_RETURN(grad_logits, WithRouterLoss(side, cache, grad_logits,
                                                     router_loss_weight));
    const Batch& batch = cache.real_batch_;
    const ConstTensor real_grad_y =
        cache.padding_.RealRows(side, grad_y, side.scratch());
    const Tensor sum = cache.padding_.NewAccumulator(
        side, grad_x, real_grad_y, SumType(*routed_, shared_.get()));
    MOE_RETURN_IF_ERROR(routed_->Backward(side, batch, cache.routed_,
                                          cache.saved_, real_grad_y,
                                          grad_logits, sum, gradients));
    if (shared_) {
      MOE_RETURN_IF_ERROR(shared_->Backward(side, {.x = batch.x}, cache.shared_,
                                            cache.saved_, real_grad_y, {}, sum,
                                            gradients));
    }
    cache.padding_.StoreAccumulator(side, sum, grad_x);
    return absl::OkStatus();
  });
}

absl::Status MoELayer::BackwardExperts(Context& context, const Cache& cache,
                                       ConstTensor grad_y, Tensor grad_x,
                                       std::span<float> grad_weights,
                                       Gradients& gradients) const {
  return Together(context, &gradients, [&](Context& side) {
    MOE_RETURN_IF_ERROR(
        CheckBackward(cache, Cache::Pass::kExperts, grad_y, grad_x));
    const Plan& plan = cache.routed_.plan;
    const size_t assignments = plan.row_of_assignment.size();
    if (!grad_weights.empty() && grad_weights.size() != assignments) {
      return Invalid("the weights' gradient has ", grad_weights.size(),
                     " entries for ", assignments, " assignments");
    }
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

const Router& MoELayer::router() const { return routed_->router()->router(); }

absl::Status MoELayer::UpdateRouter(std::span<const int64_t> load,
                                    int64_t tokens) {
  return routed_->router()->Update(load, tokens);
}

}  // namespace moe

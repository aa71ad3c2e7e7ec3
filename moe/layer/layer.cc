#include "moe/layer/layer.h"

#include <algorithm>
#include <cstdint>
#include <span>

#include "moe/base/status.h"
#include "moe/layer/checks.h"
#include "moe/layer/on_ranks.h"
#include "moe/layer/padding.h"

namespace moe {
namespace {

// Runs a public call, whose scratch memory is given back however it ends.
template <typename Body>
absl::Status Guarded(Context& context, const Body& body) {
  return CatchOutOfMemory([&]() -> absl::Status {
    const Arena::Scope scope(context.scratch());
    return body();
  });
}

// The same for a call that runs experts, which ranks make together.
template <typename Body>
absl::Status Guarded(Context& context, const ParameterSet& parameters,
                     Gradients* gradients, const Body& body) {
  return RunOnRanks(context, parameters, gradients,
                    [&] { return Guarded(context, body); });
}

template <typename T>
std::span<const T> CopyOf(std::span<const T> values, Arena& arena) {
  const std::span<T> copy = arena.Allocate<T>(std::ssize(values));
  std::ranges::copy(values, copy.begin());
  return copy;
}

}  // namespace

// The state of one forward call.
struct MoELayer::Call {
  Arena* keep;          // The cache's memory, or else scratch.
  SavedTensors* saved;  // Null unless a backward pass may follow.
  Padding padding;
  Batch batch;  // Of the real tokens.
  BranchRecord routed;
  BranchRecord shared;
};

absl::StatusOr<MoELayer::Call> MoELayer::Admit(Context& context,
                                               const Batch& batch,
                                               Cache* cache) const {
  MOE_RETURN_IF_ERROR(CheckBatch(batch, config_, context.scratch()));
  Call call{&context.scratch(), nullptr};
  call.padding = Padding(batch.x.rows, batch.mask, context.scratch());
  // The batch may be a view of this very cache, so it is copied out first.
  call.batch = call.padding.RealBatch(batch, context.scratch());
  ConstTensor x = batch.x;
  if (cache != nullptr) {
    if (x.data == cache->real_batch_.x.data) {
      x = Padding(x.rows, {}, context.scratch())
              .CopyRealRows(context, x, context.scratch());
    }
    cache->Clear();
    call.keep = &cache->saved_.arena();
    call.padding = Padding(x.rows, batch.mask, *call.keep);
    call.batch = Padding(call.padding.real_tokens(), {}, *call.keep)
                     .RealBatch(call.batch, *call.keep);
    if (cache->keep_ == Cache::Keep::kActivations) call.saved = &cache->saved_;
  }
  call.batch.x = call.saved != nullptr
                     ? call.padding.CopyRealRows(context, x, *call.keep)
                     : call.padding.RealRows(context, x, context.scratch());
  return call;
}

void MoELayer::Record(const Call& call, Cache::Pass pass, Cache* cache) const {
  if (cache == nullptr) return;
  cache->routing_ =
      call.padding.WithPadding(call.routed.gate.routing, *call.keep);
  cache->choices_ =
      call.padding.WithPadding(call.routed.gate.choices, *call.keep);
  cache->pass_ = call.saved != nullptr ? pass : Cache::Pass::kNone;
  cache->layer_id_ = id_;
  cache->weights_version_ = parameters_.Version();
  cache->padding_ = call.padding;
  cache->real_batch_ = call.batch;
  if (call.saved == nullptr) cache->real_batch_.x = {};
  cache->routed_ = call.routed;
  cache->shared_ = call.shared;
}

absl::Status MoELayer::Forward(Context& context, const Batch& batch, Tensor y,
                               Cache* cache) const {
  return Guarded(context, parameters_, nullptr, [&] {
    MOE_ASSIGN_OR_RETURN(Call call, Admit(context, batch, cache));
    MOE_RETURN_IF_ERROR(
        CheckShape("the output", y, call.padding.tokens(), config_.d_model));
    const Tensor sum = call.padding.BeginSum(context, y, call.batch.x);
    MOE_ASSIGN_OR_RETURN(call.routed, routed_.Forward(context, call.batch, sum,
                                                      *call.keep, call.saved));
    if (shared_) {
      MOE_ASSIGN_OR_RETURN(call.shared,
                           shared_->Forward(context, {.x = call.batch.x}, sum,
                                            *call.keep, call.saved));
    }
    call.padding.FinishSum(context, sum, y);
    Record(call, Cache::Pass::kLayer, cache);
    return absl::OkStatus();
  });
}

absl::Status MoELayer::Route(Context& context, const Batch& batch,
                             Cache& cache) const {
  return Guarded(context, [&] {
    MOE_ASSIGN_OR_RETURN(Call call, Admit(context, batch, &cache));
    MOE_ASSIGN_OR_RETURN(call.routed.gate,
                         gate().Forward(context, call.batch, *call.keep));
    Record(call, Cache::Pass::kNone, &cache);
    return absl::OkStatus();
  });
}

absl::Status MoELayer::RunExperts(Context& context, ConstTensor x,
                                  const Routing& routing, Tensor y,
                                  Cache* cache) const {
  return Guarded(context, parameters_, nullptr, [&] {
    MOE_RETURN_IF_ERROR(
        routing.Check(x.rows, routed_experts(), context.scratch()));
    if (routing.weights.size() != routing.experts.size()) {
      return Invalid("the routing has ", routing.weights.size(),
                     " weights for ", routing.experts.size(), " assignments");
    }
    // The routing may be a view of this very cache, which Admit empties.
    const std::span<const float> weights =
        CopyOf(routing.weights, context.scratch());
    MOE_ASSIGN_OR_RETURN(Call call,
                         Admit(context, {.x = x, .replay = &routing}, cache));
    MOE_RETURN_IF_ERROR(CheckShape("the output", y, x.rows, config_.d_model));
    call.routed.gate.routing = *call.batch.replay;
    call.routed.gate.routing.weights = CopyOf(weights, *call.keep);
    call.routed.gate.choices = call.routed.gate.routing;
    call.routed.plan = Plan::FromRouting(call.routed.gate.routing,
                                         routed_experts(), *call.keep);
    const Tensor sum = call.padding.BeginSum(context, y, call.batch.x);
    MOE_RETURN_IF_ERROR(routed_.experts().Forward(
        context, call.routed.plan, call.batch.x, sum, call.saved));
    call.padding.FinishSum(context, sum, y);
    Record(call, Cache::Pass::kExperts, cache);
    return absl::OkStatus();
  });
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
  if (cache.layer_id_ != id_)
    return absl::FailedPreconditionError("the cache is from another layer");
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
                                Gradients& gradients,
                                ConstTensor grad_logits) const {
  return Guarded(context, parameters_, &gradients, [&] {
    MOE_RETURN_IF_ERROR(
        CheckBackward(cache, Cache::Pass::kLayer, grad_y, grad_x));
    if (grad_logits.present()) {
      if (grad_logits.type != DType::kF32)
        return Invalid("the logits' gradient must be f32");
      MOE_RETURN_IF_ERROR(CheckShape("the logits' gradient", grad_logits,
                                     cache.logits().rows, cache.logits().cols));
    }
    const Batch& batch = cache.real_batch_;
    const ConstTensor real_grad_y =
        cache.padding_.RealRows(context, grad_y, context.scratch());
    const Tensor sum = cache.padding_.BeginSum(context, grad_x, real_grad_y);
    MOE_RETURN_IF_ERROR(routed_.Backward(context, batch, cache.routed_,
                                         cache.saved_, real_grad_y, grad_logits,
                                         sum, gradients));
    if (shared_) {
      MOE_RETURN_IF_ERROR(shared_->Backward(context, {.x = batch.x},
                                            cache.shared_, cache.saved_,
                                            real_grad_y, {}, sum, gradients));
    }
    cache.padding_.FinishSum(context, sum, grad_x);
    return absl::OkStatus();
  });
}

absl::Status MoELayer::BackwardExperts(Context& context, const Cache& cache,
                                       ConstTensor grad_y, Tensor grad_x,
                                       std::span<float> grad_weights,
                                       Gradients& gradients) const {
  return Guarded(context, parameters_, &gradients, [&] {
    MOE_RETURN_IF_ERROR(
        CheckBackward(cache, Cache::Pass::kExperts, grad_y, grad_x));
    const Plan& plan = cache.routed_.plan;
    if (!grad_weights.empty() && std::ssize(grad_weights) != plan.rows()) {
      return Invalid("the weights' gradient has ", grad_weights.size(),
                     " entries for ", plan.rows(), " assignments");
    }
    const Tensor sum = cache.padding_.BeginSum(context, grad_x, grad_y);
    MOE_RETURN_IF_ERROR(routed_.BackwardExperts(context, cache.real_batch_.x,
                                                plan, cache.saved_, grad_y, sum,
                                                grad_weights, gradients));
    cache.padding_.FinishSum(context, sum, grad_x);
    return absl::OkStatus();
  });
}

absl::Status MoELayer::UpdateRouter(std::span<const int64_t> load,
                                    int64_t tokens) {
  return routed_.gate()->Update(load, tokens);
}

}  // namespace moe

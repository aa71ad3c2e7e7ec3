#include "moe/layer/router_stage.h"

#include <algorithm>
#include <cstdint>
#include <memory>
#include <numeric>
#include <span>
#include <utility>

#include "moe/base/status.h"
#include "moe/device/kernels.h"
#include "moe/device/rows.h"
#include "moe/device/transfer.h"
#include "moe/routing/gate_math.h"

namespace moe {
namespace {

Gating ReadWeightOptions(Options& options, Gating gating) {
  gating.normalize = options.Bool("normalize", gating.normalize,
                                  "divide the chosen scores by their norm");
  gating.norm_order = options.Float("norm_order", gating.norm_order,
                                    "p of that p-norm", {1, 16});
  gating.norm_epsilon = options.Float("norm_epsilon", gating.norm_epsilon,
                                      "added to the norm", {.min = 0});
  gating.norm_floor = options.Float("norm_floor", gating.norm_floor,
                                    "least value of the norm", {.min = 0});
  gating.scale = options.Float("scale", gating.scale, "multiplies the weights");
  return gating;
}

std::span<const float> ValuesOrNone(const HostParameter* parameter,
                                    const Context& context) {
  return parameter == nullptr ? std::span<const float>()
                              : parameter->values(context);
}

// The number of experts that each token has, or 0 if they differ.
int64_t CommonWidth(const Routing& routing) {
  const int64_t width = routing.tokens() == 0 ? 0 : routing.offsets[1];
  for (int64_t t = 0; t <= routing.tokens() && width > 0; ++t) {
    if (routing.offsets[t] != t * width) return 0;
  }
  return width;
}

// The gradient of the choices' weights, which is zero for a dropped one.
std::span<const float> Undrop(const RouterRecord& record,
                              std::span<const float> grad_weights,
                              Arena& arena) {
  const int64_t choices = record.choices.assignments();
  if (std::ssize(grad_weights) == choices) return grad_weights;
  const std::span<float> all = arena.Allocate<float>(choices);
  std::ranges::fill(all, 0.0F);
  for (size_t i = 0; i < grad_weights.size(); ++i) {
    all[record.origins[i]] = grad_weights[i];
  }
  return all;
}

}  // namespace

RouterStage::RouterStage(const RouterStageSetup& setup,
                         std::unique_ptr<Router> router)
    : experts_(setup.experts),
      top_k_(setup.top_k),
      router_name_(setup.router_name),
      key_(RandomKey(setup.seed).Split("routing")),
      backend_(setup.backend),
      router_(std::move(router)),
      selecting_(dynamic_cast<const SelectingRouter*>(router_.get())),
      weighing_(dynamic_cast<const WeighingRouter*>(router_.get())),
      projection_(setup, setup.experts),
      capacity_(setup.options) {
  if (weighing_ != nullptr) router_->gating_.normalize = false;
  router_->gating_ = ReadWeightOptions(setup.options, gating());
  if (weighing_ != nullptr && gating().normalize) {
    setup.options.Refuse("normalize", "this router computes its own weights");
  }
  if (router_->traits_.has_loss) router_->traits_.alters_gradient = true;
  if (capacity_.limits())
    router_->traits_.looks_at_other_tokens = When::kAlways;
  if (const int64_t rows = router_->traits().extra_logits; rows > 0) {
    extra_projection_.weight = setup.parameters.Add(
        backend_.NewMatrix({.name = setup.prefix + ".extra_weight",
                            .shape = {rows, setup.d_model}}));
  }
  if (gating().selection_bias) {
    selection_bias_ =
        setup.parameters.AddHost({.name = setup.prefix + ".selection_bias",
                                  .shape = {experts_},
                                  .trainable = false});
  }
  if (setup.options.Bool("expert_scale", false,
                         "multiply by a learned scale for each expert")) {
    expert_scale_ =
        setup.parameters.AddHost({.name = setup.prefix + ".expert_scale",
                                  .shape = {experts_},
                                  .initial_mean = 1});
  }
}

absl::StatusOr<RouterRecord> RouterStage::Forward(
    Context& context, const Batch& batch, const RecordMemory& keep) const {
  MOE_RETURN_IF_ERROR(CheckTopK(batch));
  const Tensor logits =
      keep.work.AllocateTensor(DType::kF32, batch.x.rows, experts_);
  MOE_RETURN_IF_ERROR(projection_.Forward(context, batch.x, logits));
  RouterRecord record{logits};
  if (FillsSlots(batch)) {
    record.slots = FillSlots(context, batch, logits, keep.work);
    return record;
  }
  if (extra_projection_.weight != nullptr) {
    const Tensor extra = keep.work.AllocateTensor(
        DType::kF32, batch.x.rows, router_->traits().extra_logits);
    MOE_RETURN_IF_ERROR(
        backend_.Project(context, Plan::Dense(batch.x.rows, context.scratch()),
                         batch.x, extra_projection_, {}, extra, {}));
    record.extra_logits = Download(context, extra, keep.host);
  }
  record.logits = Download(context, logits, keep.host);
  MOE_RETURN_IF_ERROR(Decide(context.host(), batch, record, keep.host));
  return record;
}

bool RouterStage::FillsSlots(const Batch& batch) const {
  return selecting_ == nullptr && !capacity_.limits() &&
         !router_->traits().has_loss && extra_projection_.weight == nullptr &&
         (batch.replay == nullptr || CommonWidth(*batch.replay) > 0);
}

TopKRule RouterStage::RuleFor(const Context& context, const Batch& batch,
                              ConstTensor logits) const {
  return {.gating = gating(),
          .top_k = batch.replay == nullptr ? TopKOf(batch)
                                           : CommonWidth(*batch.replay),
          .logits = logits,
          .selection_bias = ValuesOrNone(selection_bias_, context),
          .expert_scale = ValuesOrNone(expert_scale_, context),
          .replays = batch.replay != nullptr,
          .weight_type = batch.x.type};
}

SlotRouting RouterStage::FillSlots(Context& context, const Batch& batch,
                                   ConstTensor logits, Arena& keep) const {
  const TopKRule rule = RuleFor(context, batch, logits);
  const auto experts = keep.Allocate<int32_t>(logits.rows * rule.top_k);
  const auto weights = keep.Allocate<float>(logits.rows * rule.top_k);
  if (rule.replays) {
    context.stream()->Copy(batch.replay->experts.data(), experts.data(),
                           experts.size_bytes());
  }
  KernelsOf(context)->Route(context, rule, experts, weights);
  return {rule.top_k, experts, weights};
}

absl::StatusOr<Routing> RouterStage::Route(Context& context, const Batch& batch,
                                           ConstTensor logits,
                                           Arena& keep) const {
  MOE_RETURN_IF_ERROR(CheckTopK(batch));
  RouterRecord record{
      .logits = logits,
      .extra_logits =
          ScratchZeros(context, logits.rows, router_->traits().extra_logits)};
  MOE_RETURN_IF_ERROR(Decide(context, batch, record, keep));
  return record.routing;
}

absl::Status RouterStage::Decide(Context& context, const Batch& batch,
                                 RouterRecord& record, Arena& keep) const {
  RouterInput input = InputFor(batch, record);
  if (selecting_ == nullptr || input.tokens() == 0) {
    record.choices = ChooseTopK(context, batch, input.logits, keep);
  } else {
    const Tensor scores =
        keep.AllocateTensor(DType::kF32, input.tokens(), experts_);
    input.ForEachToken(context, [&](int64_t token, std::span<float> row) {
      ComputeScores(gating().score, input.LogitsOf(token),
                    {scores.Row(token), row.size()});
    });
    record.scores = input.scores = scores;
    MOE_ASSIGN_OR_RETURN(record.choices,
                         AskRouter(context, input, batch, keep));
  }
  record.routing = record.choices;
  if (capacity_.limits()) {
    const Capacity::Result seated =
        capacity_.Apply(record.choices, batch.sequence_offsets, experts_,
                        input.top_k, keep, context.scratch());
    record.routing = seated.routing;
    record.origins = seated.origins;
  }
  return absl::OkStatus();
}

Routing RouterStage::ChooseTopK(Context& context, const Batch& batch,
                                ConstTensor logits, Arena& keep) const {
  const TopKRule rule = RuleFor(context, batch, logits);
  // A replay already lies in memory that outlives the record.
  const std::span<const int64_t> offsets =
      rule.replays ? batch.replay->offsets
                   : EvenOffsets(logits.rows, rule.top_k, keep);
  const std::span<int32_t> experts = keep.Allocate<int32_t>(offsets.back());
  const std::span<float> weights = keep.Allocate<float>(offsets.back());
  if (rule.replays) std::ranges::copy(batch.replay->experts, experts.begin());
  ChooseAndWeigh(context, rule, offsets, experts, weights);
  return {offsets, experts, weights};
}

absl::StatusOr<Routing> RouterStage::AskRouter(Context& context,
                                               const RouterInput& input,
                                               const Batch& batch,
                                               Arena& keep) const {
  absl::StatusOr<Routing> chosen =
      batch.replay != nullptr ? *batch.replay : Select(context, input, keep);
  if (!chosen.ok()) {
    return Within(absl::StrCat("the router \"", router_name_, "\""),
                  chosen.status());
  }
  if (weighing_ == nullptr) {
    return ChooseTopK(context, {.x = batch.x, .replay = &*chosen}, input.logits,
                      keep);
  }
  const std::span<float> weights = keep.Allocate<float>(chosen->assignments());
  const Arena::Scope scope(context.scratch());
  weighing_->Weigh(context, input, *chosen, weights);
  ScaleShares(RuleFor(context, batch, input.logits), chosen->experts, weights);
  return Routing{chosen->offsets, chosen->experts, weights};
}

absl::StatusOr<Routing> RouterStage::Select(Context& context,
                                            const RouterInput& input,
                                            Arena& keep) const {
  if (router_->traits().needs_token_ids && input.token_ids.empty()) {
    return Invalid("it needs token ids (input_ids), but the batch has none");
  }
  Selection selection(input.tokens(), experts_, context.scratch());
  {
    const Arena::Scope scope(context.scratch());
    MOE_RETURN_IF_ERROR(selecting_->Select(context, input, selection));
  }
  const Routing chosen = selection.ToRouting(keep);
  MOE_RETURN_IF_ERROR(
      chosen.Check(input.tokens(), experts_, context.scratch()));
  return chosen;
}

absl::Status RouterStage::Backward(Context& context, const Batch& batch,
                                   const RouterRecord& record,
                                   std::span<const float> grad_weights,
                                   ConstTensor extra_grad_logits, Tensor grad_x,
                                   Gradients& gradients) const {
  const Arena::Scope scope(context.scratch());
  Context& side = record.has_slots() ? context : context.host();
  const int64_t tokens = batch.x.rows;
  const LogitGradients grad{
      ScratchZeros(side, tokens, experts_),
      ScratchZeros(side, tokens, router_->traits().extra_logits)};
  if (extra_grad_logits.present())
    CopyTensor(context, extra_grad_logits, grad.logits);
  const Tensor grad_scales = ScratchZeros(
      side, tokens, gradients.Tracks(expert_scale_) ? experts_ : 0);
  if (record.has_slots()) {
    KernelsOf(side)->RouteBackward(side, RuleFor(side, batch, record.projected),
                                   record.slots.experts, grad_weights,
                                   grad.logits, grad_scales);
  } else {
    DecideBackward(side, batch, record,
                   Download(context, grad_weights, side.scratch()), grad,
                   grad_scales);
  }
  if (grad_scales.present()) {
    SumGroups(side, Plan::Dense(tokens, side.scratch()), grad_scales,
              {gradients.Of(*expert_scale_, side).data(), 1, experts_});
  }
  if (grad.extra_logits.present()) {
    MOE_RETURN_IF_ERROR(backend_.ProjectBackward(
        context, Plan::Dense(tokens, context.scratch()), batch.x,
        extra_projection_, Upload(context, grad.extra_logits), grad_x,
        gradients));
  }
  return projection_.Backward(context, batch.x, record.projected,
                              Upload(context, grad.logits), grad_x, gradients);
}

void RouterStage::DecideBackward(Context& context, const Batch& batch,
                                 const RouterRecord& record,
                                 std::span<const float> grad_weights,
                                 const LogitGradients& grad,
                                 Tensor grad_scales) const {
  Arena& arena = context.scratch();
  const Routing& choices = record.choices;
  const TopKRule rule = RuleFor(context, batch, record.logits);
  grad_weights = Undrop(record, grad_weights, arena);
  if (weighing_ == nullptr || choices.tokens() == 0) {
    return WeightsBackward(context, rule, choices, grad_weights, grad.logits,
                           grad_scales);
  }
  const RouterInput input = InputFor(batch, record);
  const auto shares = arena.Allocate<float>(choices.assignments());
  const auto grad_shares = arena.Allocate<float>(choices.assignments());
  if (grad_scales.present()) weighing_->Weigh(context, input, choices, shares);
  for (int64_t token = 0; token < choices.tokens(); ++token) {
    ScaleSharesBackward(rule, choices, token, shares, grad_weights, grad_shares,
                        grad_scales);
  }
  weighing_->WeighBackward(context, input, choices, grad_shares, grad);
}

absl::StatusOr<double> RouterStage::Loss(Context& context,
                                         const RouterRecord& record,
                                         Ranks* ranks,
                                         Tensor grad_logits) const {
  const Arena::Scope scope(context.scratch());
  const Routing& choices = record.choices;
  // The load, then the tokens.
  const auto counts = context.scratch().Allocate<int64_t>(experts_ + 1);
  std::ranges::fill(counts, 0);
  KernelsOf(context)->CountLoad(context, choices.experts, choices.tokens(),
                                counts.first(experts_), &counts.back());
  if (ranks != nullptr)
    MOE_RETURN_IF_ERROR(ranks->Sum("the load for the router's loss", counts));
  if (choices.tokens() == 0) return 0.0;
  return router_->Loss(
      context, {record.logits, choices, counts.first(experts_), counts.back()},
      grad_logits);
}

RouterInput RouterStage::InputFor(const Batch& batch,
                                  const RouterRecord& record) const {
  return {.logits = record.logits,
          .scores = record.scores,
          .extra_logits = record.extra_logits,
          .selection_bias = selection_bias_ != nullptr
                                ? selection_bias_->values()
                                : std::span<const float>(),
          .token_ids = batch.token_ids,
          .sequence_offsets = batch.sequence_offsets,
          .mode = batch.mode,
          .key = key_.Split(batch.random_counter),
          .top_k = TopKOf(batch)};
}

bool RouterStage::HasTrackedParameter(const Gradients& gradients) const {
  return projection_.HasTrackedParameter(gradients) ||
         gradients.Tracks(extra_projection_.weight) ||
         gradients.Tracks(expert_scale_);
}

absl::Status RouterStage::Update(std::span<const int64_t> load,
                                 int64_t tokens) {
  if (std::ssize(load) != experts_) {
    return Invalid("the load has ", load.size(), " counts, but there are ",
                   experts_, " experts");
  }
  router_->Update(load, tokens);
  if (selection_bias_ == nullptr) return absl::OkStatus();
  const int64_t total = std::reduce(load.begin(), load.end());
  const std::span<float> bias = selection_bias_->mutable_values();
  for (int64_t e = 0; e < experts_; ++e) {
    if (load[e] * experts_ < total) bias[e] += gating().bias_update_rate;
    if (load[e] * experts_ > total) bias[e] -= gating().bias_update_rate;
  }
  return CatchFailures([&] {
    selection_bias_->Publish();
    return absl::OkStatus();
  });
}

absl::Status RouterStage::CheckTopK(const Batch& batch) const {
  if (TopKOf(batch) >= 1 && TopKOf(batch) <= Reachable())
    return absl::OkStatus();
  return Invalid("the batch's top_k is ", TopKOf(batch),
                 ", but must be from 1 to ", Reachable());
}

int64_t RouterStage::Reachable() const {
  const GroupLimit& groups = gating().groups;
  return groups.limits() ? experts_ / groups.count * groups.kept : experts_;
}

}  // namespace moe

#include "moe/layer/gate.h"

#include <algorithm>
#include <cstdint>
#include <memory>
#include <numeric>
#include <span>
#include <utility>

#include "moe/base/status.h"
#include "moe/device/transfer.h"
#include "moe/routing/gate_math.h"

namespace moe {
namespace {

// Routing a token takes about as long as touching this many elements an expert.
constexpr int64_t kCostPerExpert = 4;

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

// `tensor`, which is in main memory, on the context's side.
Tensor MovedTo(Context& context, Tensor tensor) {
  if (context.device() == nullptr || !tensor.present()) return tensor;
  const Tensor copy =
      context.scratch().AllocateTensor(tensor.type, tensor.rows, tensor.cols);
  CopyTensor(context, tensor, copy);
  return copy;
}

// The gradient of the choices' weights, which is zero for a dropped one.
std::span<const float> Undrop(const GateRecord& record,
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

Gate::Gate(const GateSetup& setup, std::unique_ptr<Router> router)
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

absl::StatusOr<GateRecord> Gate::Forward(Context& context, const Batch& batch,
                                         const RecordMemory& keep) const {
  MOE_RETURN_IF_ERROR(CheckTopK(batch));
  const Tensor logits =
      keep.work.AllocateTensor(DType::kF32, batch.x.rows, experts_);
  MOE_RETURN_IF_ERROR(projection_.Forward(context, batch.x, logits));
  GateRecord record{logits};
  if (StaysOnDevice(context, batch)) {
    record.slots = DecideOnDevice(context, batch, logits, keep.work);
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

absl::StatusOr<Routing> Gate::Route(Context& context, const Batch& batch,
                                    ConstTensor logits, Arena& keep) const {
  MOE_RETURN_IF_ERROR(CheckTopK(batch));
  GateRecord record{.logits = logits,
                    .extra_logits = ScratchZeros(
                        context, logits.rows, router_->traits().extra_logits)};
  MOE_RETURN_IF_ERROR(Decide(context, batch, record, keep));
  return record.routing;
}

absl::Status Gate::Decide(Context& context, const Batch& batch,
                          GateRecord& record, Arena& keep) const {
  RouterInput input = InputFor(batch, record);
  if (selecting_ == nullptr || input.tokens() == 0) {
    record.choices = ChooseTopK(context, input, batch, keep);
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

// Chooses and weighs in one pass over the tokens.
Routing Gate::ChooseTopK(Context& context, const RouterInput& input,
                         const Batch& batch, Arena& keep) const {
  const int64_t tokens = input.tokens();
  const Routing* replay = batch.replay;
  const std::span<int64_t> offsets = keep.Allocate<int64_t>(tokens + 1);
  for (int64_t t = 0; t <= tokens; ++t) {
    offsets[t] = replay != nullptr ? replay->offsets[t] : t * input.top_k;
  }
  const std::span<int32_t> experts = keep.Allocate<int32_t>(offsets.back());
  const std::span<float> weights = keep.Allocate<float>(offsets.back());
  if (replay != nullptr) std::ranges::copy(replay->experts, experts.begin());

  constexpr int64_t kTokensAtOnce = 16;  // Their logits stay in L1.
  const Arena::Scope scope(context.scratch());
  const PerWorker<float> scratch(context, kTokensAtOnce * experts_);
  const std::span<float> chosen =
      context.scratch().Allocate<float>(offsets.back());
  context.ForRanges(
      tokens, kCostPerExpert * experts_,
      [&](int64_t begin, int64_t end, int worker) {
        for (int64_t first = begin; first < end; first += kTokensAtOnce) {
          const int64_t count = std::min(kTokensAtOnce, end - first);
          const ConstTensor logits(input.logits.At(first), DType::kF32, count,
                                   experts_, input.logits.stride);
          const int64_t start = offsets[first];
          const int64_t assignments = offsets[first + count] - start;
          if (replay == nullptr) {
            ChooseExperts(gating(), logits, input.selection_bias, input.top_k,
                          &experts[start], scratch[worker]);
          }
          ComputeSharesOfRows(gating(), logits,
                              {offsets.subspan(first, count + 1), experts},
                              weights, chosen, scratch[worker]);
          Scale(batch.x.type, experts.subspan(start, assignments),
                weights.subspan(start, assignments));
        }
      });
  return Routing{offsets, experts, weights};
}

absl::StatusOr<Routing> Gate::AskRouter(Context& context,
                                        const RouterInput& input,
                                        const Batch& batch, Arena& keep) const {
  // A replay already lies in memory that outlives the record.
  absl::StatusOr<Routing> chosen =
      batch.replay != nullptr ? *batch.replay : Select(context, input, keep);
  if (!chosen.ok()) {
    return Within(absl::StrCat("the router \"", router_name_, "\""),
                  chosen.status());
  }
  if (weighing_ == nullptr) {
    return ChooseTopK(context, input, {.x = batch.x, .replay = &*chosen}, keep);
  }
  const std::span<float> weights = keep.Allocate<float>(chosen->assignments());
  const Arena::Scope scope(context.scratch());
  weighing_->Weigh(context, input, *chosen, weights);
  Scale(batch.x.type, chosen->experts, weights);
  return Routing{chosen->offsets, chosen->experts, weights};
}

absl::StatusOr<Routing> Gate::Select(Context& context, const RouterInput& input,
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

void Gate::Scale(DType type, std::span<const int32_t> experts,
                 std::span<float> shares) const {
  if (expert_scale_ != nullptr || gating().scale != 1) {
    for (size_t i = 0; i < experts.size(); ++i)
      shares[i] *= ScaleOf(experts[i]);
  }
  if (type == DType::kBF16) {
    for (float& share : shares) {
      share = hwy::F32FromBF16(hwy::BF16FromF32(share));
    }
  }
}

absl::Status Gate::Backward(Context& context, const Batch& batch,
                            const GateRecord& record,
                            std::span<const float> grad_weights,
                            ConstTensor extra_grad_logits, Tensor grad_x,
                            Gradients& gradients) const {
  Context& host = context.host();
  const Arena::Scope scope(context.scratch());
  LogitGradients grad;
  if (record.stayed_on_device()) {
    grad = DecideBackwardOnDevice(context, batch, record, grad_weights,
                                  extra_grad_logits, gradients);
  } else {
    grad = DecideBackward(
        host, batch, record, Download(context, grad_weights, host.scratch()),
        Download(context, extra_grad_logits, host.scratch()), gradients);
    grad = {MovedTo(context, grad.logits), MovedTo(context, grad.extra_logits)};
  }
  if (grad.extra_logits.present()) {
    MOE_RETURN_IF_ERROR(backend_.ProjectBackward(
        context, Plan::Dense(batch.x.rows, context.scratch()), batch.x,
        extra_projection_, grad.extra_logits, grad_x, gradients));
  }
  return projection_.Backward(context, batch.x, record.projected, grad.logits,
                              grad_x, gradients);
}

LogitGradients Gate::DecideBackward(Context& context, const Batch& batch,
                                    const GateRecord& record,
                                    std::span<const float> grad_weights,
                                    ConstTensor extra_grad_logits,
                                    Gradients& gradients) const {
  Arena& arena = context.scratch();
  const int64_t tokens = batch.x.rows;
  const Routing& choices = record.choices;
  grad_weights = Undrop(record, grad_weights, arena);
  const std::span<float> shares = arena.Allocate<float>(choices.assignments());
  const std::span<float> grad_shares =
      arena.Allocate<float>(std::ssize(shares));
  for (size_t i = 0; i < shares.size(); ++i) {
    grad_shares[i] = grad_weights[i] * ScaleOf(choices.experts[i]);
  }
  const LogitGradients grad{
      ScratchZeros(context, tokens, experts_),
      ScratchZeros(context, tokens, router_->traits().extra_logits)};
  for (int64_t t = 0; extra_grad_logits.present() && t < tokens; ++t) {
    std::copy_n(extra_grad_logits.Row(t), experts_, grad.logits.Row(t));
  }
  SharesAndBackward(context, InputFor(batch, record), choices, shares,
                    grad_shares, grad);
  if (gradients.Tracks(expert_scale_)) {
    const std::span<float> grad_scale = gradients.Of(*expert_scale_);
    for (size_t i = 0; i < shares.size(); ++i) {
      grad_scale[choices.experts[i]] +=
          grad_weights[i] * gating().scale * shares[i];
    }
  }
  return grad;
}

void Gate::SharesAndBackward(Context& context, const RouterInput& input,
                             const Routing& choices, std::span<float> shares,
                             std::span<float> grad_shares,
                             const LogitGradients& grad) const {
  if (weighing_ != nullptr && input.tokens() > 0) {
    if (expert_scale_ != nullptr) {
      weighing_->Weigh(context, input, choices, shares);
    }
    weighing_->WeighBackward(context, input, choices, grad_shares, grad);
    return;
  }
  input.ForEachToken(context, [&](int64_t token, std::span<float> scratch) {
    const std::span<const float> z = input.LogitsOf(token);
    const std::span<const int32_t> chosen = choices.ExpertsOf(token);
    const std::span<float> row = choices.RowOf(shares, token);
    const bool divided = ComputeShares(gating(), z, chosen, row, scratch);
    SharesBackward(gating(), z, chosen, row, divided,
                   choices.RowOf(grad_shares, token),
                   {grad.logits.Row(token), z.size()}, scratch);
  });
}

RouterInput Gate::InputFor(const Batch& batch, const GateRecord& record) const {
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

bool Gate::HasTrackedParameter(const Gradients& gradients) const {
  return projection_.HasTrackedParameter(gradients) ||
         gradients.Tracks(extra_projection_.weight) ||
         gradients.Tracks(expert_scale_);
}

absl::Status Gate::Update(std::span<const int64_t> load, int64_t tokens) {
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

absl::Status Gate::CheckTopK(const Batch& batch) const {
  if (TopKOf(batch) >= 1 && TopKOf(batch) <= Reachable())
    return absl::OkStatus();
  return Invalid("the batch's top_k is ", TopKOf(batch),
                 ", but must be from 1 to ", Reachable());
}

int64_t Gate::Reachable() const {
  const GroupLimit& groups = gating().groups;
  return groups.limits() ? experts_ / groups.count * groups.kept : experts_;
}

float Gate::ScaleOf(int32_t expert) const {
  return expert_scale_ == nullptr
             ? gating().scale
             : gating().scale * expert_scale_->values()[expert];
}

}  // namespace moe

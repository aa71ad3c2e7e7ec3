#include "moe/layer/router_stage.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <memory>
#include <numeric>
#include <span>
#include <utility>
#include <vector>

#include "moe/base/status.h"
#include "moe/device/kernels.h"
#include "moe/device/transfer.h"
#include "moe/parallel/partition.h"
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

Tensor ZerosIn(const Context& context, Arena& arena, int64_t rows,
               int64_t cols) {
  return FillWithZeros(context, arena.AllocateTensor(DType::kF32, rows, cols));
}

}  // namespace

RouterStage::RouterStage(const RouterStageSetup& setup,
                         std::unique_ptr<Router> router)
    : d_model_(setup.d_model),
      experts_(setup.experts),
      top_k_(setup.top_k),
      router_name_(setup.router_name),
      key_(RandomKey(setup.seed).Split("routing")),
      ranks_(RanksOf(setup.parameters.partition())),
      router_(std::move(router)),
      selecting_(dynamic_cast<const SelectingRouter*>(router_.get())),
      weighing_(dynamic_cast<const WeighingRouter*>(router_.get())),
      scorer_(dynamic_cast<const Scorer*>(router_.get())),
      observer_(dynamic_cast<Observer*>(router_.get())),
      own_parameters_(setup.own_parameters.begin(), setup.own_parameters.end()),
      capacity_(setup.options) {
  AddProjections(setup);
  if (weighing_ != nullptr) router_->gating_.normalize = false;
  router_->gating_ = ReadWeightOptions(setup.options, gating());
  if (weighing_ != nullptr && gating().normalize) {
    setup.options.Refuse("normalize", "this router computes its own weights");
  }
  if (capacity_.limits())
    router_->traits_.looks_at_other_tokens = When::kAlways;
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

void RouterStage::AddProjections(const RouterStageSetup& setup) {
  const auto add = [&](const Router::Setup::Projection& spec) {
    projections_.emplace_back(setup, spec);
    return static_cast<int>(projections_.size()) - 1;
  };
  for (const Router::Setup::Projection& spec : setup.projections) {
    if (scorer_ == nullptr && spec.name == RouterProjection::kMain) {
      setup.options.Refuse(
          "type", "only a Scorer may add the projection named \"weight\"");
    }
    add(spec);
  }
  if (scorer_ == nullptr)
    logits_index_ = add({RouterProjection::kMain, experts_, 1});
  if (traits().extra_logits > 0)
    extra_index_ = add({"extra_weight", traits().extra_logits, 0});
}

absl::StatusOr<RouterRecord> RouterStage::Forward(Context& context,
                                                  const Batch& batch,
                                                  const RecordMemory& keep,
                                                  ConstTensor logits) const {
  MOE_RETURN_IF_ERROR(Check(batch));
  RouterRecord record;
  MOE_RETURN_IF_ERROR(Project(context, batch, logits, record, keep));
  if (FillsSlots(batch)) {
    record.slots = FillSlots(context, batch, record.projected, keep.work);
    return record;
  }
  Fetch(context, batch, record, keep.host);
  MOE_RETURN_IF_ERROR(Decide(context.host(), batch, record, keep.host));
  return record;
}

absl::Status RouterStage::Project(Context& context, const Batch& batch,
                                  ConstTensor given_logits,
                                  RouterRecord& record,
                                  const RecordMemory& keep) const {
  const bool given = record.logits_were_given = given_logits.present();
  const int64_t tokens = given ? given_logits.rows : batch.x.rows;
  const auto products =
      keep.host.Allocate<ConstTensor>(std::ssize(projections_));
  for (int i = 0; i < std::ssize(products); ++i) {
    const int64_t outputs = projections_[i].outputs();
    if (given && i == logits_index_) {
      products[i] = given_logits;
    } else if (!batch.x.present()) {
      products[i] = ZerosIn(context, keep.work, tokens, outputs);
    } else {
      const Tensor to = keep.work.AllocateTensor(DType::kF32, tokens, outputs);
      MOE_RETURN_IF_ERROR(projections_[i].Forward(context, batch.x, to));
      products[i] = to;
    }
  }
  record.products = products;
  record.projected =
      logits_index_ == kNone ? given_logits : products[logits_index_];
  return absl::OkStatus();
}

bool RouterStage::FillsSlots(const Batch& batch) const {
  return selecting_ == nullptr && scorer_ == nullptr && observer_ == nullptr &&
         !capacity_.limits() && !traits().has_loss &&
         traits().state_size == 0 && projections_.size() == 1 &&
         own_parameters_.empty() &&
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

void RouterStage::Fetch(Context& context, const Batch& batch,
                        RouterRecord& record, Arena& keep) const {
  const auto near = keep.Allocate<ConstTensor>(std::ssize(projections_));
  for (size_t i = 0; i < near.size(); ++i)
    near[i] = Download(context, record.products[i], keep);
  record.projections = near;
  record.logits = logits_index_ == kNone
                      ? Download(context, record.projected, keep)
                      : near[logits_index_];
  if (traits().reads_input) {
    const Tensor x =
        keep.AllocateTensor(DType::kF32, batch.x.rows, batch.x.cols);
    CopyTensor(context, batch.x, x);
    record.x = x;
  }
  const int64_t sequences = SequencesIn(batch.sequence_offsets);
  const int64_t size = traits().state_size;
  if (size == 0) return;
  record.state = batch.router_state.empty()
                     ? ZerosIn(context.host(), keep, sequences, size)
                     : ConstTensor(batch.router_state.data(), sequences, size);
}

absl::Status RouterStage::Decide(Context& context, const Batch& batch,
                                 RouterRecord& record, Arena& keep) const {
  RouterInput input = InputFor(batch, record, keep);
  record.next_state = input.next_state;
  if (!record.logits.present()) {
    const Tensor logits =
        keep.AllocateTensor(DType::kF32, batch.x.rows, experts_);
    record.logits = input.logits = logits;
    const Arena::Scope scope(context.scratch());
    if (input.tokens() > 0) scorer_->Logits(context, input, logits);
  }
  if (selecting_ != nullptr || observer_ != nullptr || traits().has_loss) {
    const Tensor scores =
        keep.AllocateTensor(DType::kF32, input.tokens(), experts_);
    input.ForEachToken(context, [&](int64_t token, std::span<float> row) {
      ComputeScores(gating().score, input.LogitsOf(token),
                    {scores.Row(token), row.size()});
    });
    record.scores = input.scores = scores;
  }
  if (selecting_ == nullptr || input.tokens() == 0) {
    record.choices = ChooseTopK(context, batch, input.logits, keep);
  } else {
    MOE_ASSIGN_OR_RETURN(record.choices,
                         AskRouter(context, input, batch, keep));
  }
  if (observer_ != nullptr && batch.mode == Mode::kTraining &&
      !batch.recomputation) {
    record.observed = Observe(context, input, record.choices, keep);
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

std::span<const int64_t> RouterStage::Observe(Context& context,
                                              const RouterInput& input,
                                              const Routing& chosen,
                                              Arena& keep) const {
  const auto units = keep.Allocate<int64_t>(observer_->sums());
  const Arena::Scope scope(context.scratch());
  const auto sums = context.scratch().Allocate<double>(observer_->sums());
  std::ranges::fill(sums, 0.0);
  if (input.tokens() > 0) observer_->Observe(context, input, chosen, sums);
  const bool fits = std::ranges::all_of(
      sums, [](double sum) { return std::abs(sum) < 0x1p38; });
  std::ranges::transform(sums, units.begin(), [&](double sum) {
    return fits ? std::llround(sum / Observer::kObservationUnit) : 0;
  });
  return units;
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

absl::StatusOr<double> RouterStage::Loss(Context& context, const Batch& batch,
                                         const RouterRecord& record,
                                         const RouterGradients* grad) const {
  const Arena::Scope scope(context.scratch());
  const Routing& choices = record.choices;
  // The load, then the tokens.
  const auto counts = context.scratch().Allocate<int64_t>(experts_ + 1);
  std::ranges::fill(counts, 0);
  KernelsOf(context)->CountLoad(context, choices.experts, choices.tokens(),
                                counts.first(experts_), &counts.back());
  if (ranks_ != nullptr)
    MOE_RETURN_IF_ERROR(ranks_->Sum("the load for the router's loss", counts));
  if (choices.tokens() == 0) return 0.0;
  const RouterInput input = InputFor(batch, record, context.scratch());
  return router_->Loss(context,
                       {record.logits, choices, counts.first(experts_),
                        counts.back(), &input, grad},
                       grad == nullptr ? Tensor() : grad->logits);
}

RouterInput RouterStage::InputFor(const Batch& batch,
                                  const RouterRecord& record,
                                  Arena& arena) const {
  const ConstTensor state = record.state;
  const Tensor next(arena.Allocate<float>(state.rows * state.cols).data(),
                    state.rows, state.cols);
  for (int64_t s = 0; s < state.rows; ++s)
    std::copy_n(state.Row(s), state.cols, next.Row(s));
  return {
      .logits = record.logits,
      .scores = record.scores,
      .extra_logits = extra_index_ == kNone ? ConstTensor()
                                            : record.projections[extra_index_],
      .selection_bias = selection_bias_ != nullptr ? selection_bias_->values()
                                                   : std::span<const float>(),
      .token_ids = batch.token_ids,
      .sequence_offsets = batch.sequence_offsets,
      .mode = batch.mode,
      .key = key_.Split(batch.random_counter),
      .top_k = TopKOf(batch),
      .x = record.x,
      .projections = record.projections,
      .state = state,
      .next_state = next,
      .resident = batch.resident};
}

absl::Status RouterStage::Update(std::span<const int64_t> load, int64_t tokens,
                                 std::span<const int64_t> observed) {
  if (std::ssize(load) != experts_) {
    return Invalid("the load has ", load.size(), " counts, but there are ",
                   experts_, " experts");
  }
  if (!observed.empty()) {
    const int64_t wanted = observer_ == nullptr ? 0 : observer_->sums();
    if (std::ssize(observed) != wanted) {
      return Invalid("there are ", observed.size(),
                     " observed sums, but the router keeps ", wanted);
    }
    std::vector<double> sums(observed.begin(), observed.end());
    for (double& sum : sums) sum *= Observer::kObservationUnit;
    observer_->Learn(sums);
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

absl::Status RouterStage::Check(const Batch& batch) const {
  if (TopKOf(batch) < 1 || TopKOf(batch) > Reachable()) {
    return Invalid("the batch's top_k is ", TopKOf(batch),
                   ", but must be from 1 to ", Reachable());
  }
  if (traits().reads_input && !batch.x.present()) {
    return Invalid("the router \"", router_name_,
                   "\" reads the input, so logits are not enough for it");
  }
  return absl::OkStatus();
}

int64_t RouterStage::Reachable() const {
  const GroupLimit& groups = gating().groups;
  return groups.limits() ? experts_ / groups.count * groups.kept : experts_;
}

}  // namespace moe

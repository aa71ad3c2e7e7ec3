#include "moe/training/trainer.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "moe/base/status.h"

namespace moe {

namespace {

// Ranks that differed here would let their copies of the router drift apart.
absl::Status CheckSameStep(Ranks& ranks, const TrainerOptions& options) {
  const AdamWOptions& adamw = options.adamw;
  return ranks.CheckSame(
      "the step's options",
      absl::StrFormat("learning_rate %.15g, betas %.15g and %.15g, epsilon "
                      "%.15g, weight_decay %.15g, max_gradient_norm %.15g",
                      adamw.learning_rate, adamw.beta1, adamw.beta2,
                      adamw.epsilon, adamw.weight_decay,
                      options.max_gradient_norm));
}

}  // namespace

absl::Status TrainerOptions::Check() const {
  if (std::isnan(max_gradient_norm) || max_gradient_norm < 0) {
    return Invalid("max_gradient_norm is ", max_gradient_norm,
                   ", but must be at least 0");
  }
  MOE_RETURN_IF_ERROR(adamw.Check());
  return auxiliary.Check();
}

Trainer::Trainer(MoELayer layer, AdamW optimizer)
    : layer_(std::move(layer)),
      optimizer_(std::move(optimizer)),
      load_(layer_.routing_choices()),
      last_load_(layer_.routing_choices()) {}

absl::StatusOr<Trainer> Trainer::Create(MoELayer layer,
                                        const TrainerOptions& options,
                                        std::vector<std::string> frozen) {
  MOE_RETURN_IF_ERROR(options.Check());
  MOE_ASSIGN_OR_RETURN(AdamW optimizer,
                       AdamW::Create(layer.parameters(), frozen));
  Trainer trainer(std::move(layer), std::move(optimizer));
  trainer.options_ = options;
  trainer.frozen_ = std::move(frozen);
  return trainer;
}

absl::Status Trainer::Forward(Context& context, Batch batch, Tensor y,
                              Cache* cache) {
  if (cache == nullptr) cache = &cache_;
  batch.mode = Mode::kTraining;
  batch.random_counter = progress_.random_counter;
  MOE_RETURN_IF_ERROR(layer_.Forward(context, batch, y, cache));
  ++progress_.random_counter;
  MOE_ASSIGN_OR_RETURN(last_load_, Load::OfAllRanks(layer_, *cache));
  load_.Add(last_load_);
  return absl::OkStatus();
}

absl::Status Trainer::Recompute(Context& context, Batch batch,
                                const Cache& original, Tensor y, Cache* cache) {
  batch.mode = Mode::kTraining;
  batch.random_counter = original.real_batch().random_counter;
  batch.router_state = original.real_batch().router_state;
  batch.next_router_state = {};
  batch.resident = original.real_batch().resident;
  batch.recomputation = true;
  return layer_.Forward(context, batch, y, cache == nullptr ? &cache_ : cache);
}

absl::Status Trainer::Backward(Context& context, ConstTensor grad_y,
                               Tensor grad_x, const Cache* cache) {
  if (cache == nullptr) cache = &cache_;
  return Report(CatchFailures([&] {
    const Arena::Scope scope(context.scratch());
    Tensor grad_logits;
    last_losses_ = {};
    const AuxiliaryWeights& weights = options_.auxiliary;
    if (weights.any() || layer_.router().traits().has_loss) {
      const RouterLogits batch = RouterLogits::Of(layer_, *cache);
      if (weights.any()) {
        grad_logits = context.scratch().AllocateTensor(
            DType::kF32, batch.logits.rows, batch.logits.cols);
      }
      MOE_ASSIGN_OR_RETURN(
          const AuxiliaryLosses own,
          ComputeAuxiliaryLosses(context, batch, weights, grad_logits));
      std::array sums = {own.batch_balance, own.sequence_balance, own.z,
                         own.router};
      MOE_RETURN_IF_ERROR(
          SumOverRanks(batch.ranks, "the auxiliary losses", sums));
      last_losses_ = {sums[0], sums[1], sums[2], sums[3]};
    }
    return layer_.Backward(context, *cache, grad_y, grad_x,
                           optimizer_.gradients(), grad_logits,
                           static_cast<float>(weights.router));
  }));
}

absl::Status Trainer::Report(const absl::Status& status) const {
  const Partition* partition = layer_.partition();
  return partition == nullptr ? status : partition->parallelism.Report(status);
}

absl::StatusOr<StepReport> Trainer::Step(Context& context,
                                         const TrainerOptions& options) {
  absl::StatusOr<StepReport> report = StepHere(context, options);
  MOE_RETURN_IF_ERROR(Report(report.status()));
  return report;
}

absl::StatusOr<StepReport> Trainer::StepHere(Context& context,
                                             const TrainerOptions& options) {
  MOE_RETURN_IF_ERROR(options.Check());
  if (const Partition* partition = layer_.partition())
    MOE_RETURN_IF_ERROR(CheckSameStep(partition->ranks(), options));
  const absl::StatusOr<double> norm =
      optimizer_.ClipAndStep(context, options.adamw, options.max_gradient_norm);
  // A batch that ruined the gradients must not move the next step's bias.
  if (absl::IsOutOfRange(norm.status())) load_.ResetWindow();
  MOE_RETURN_IF_ERROR(norm.status());
  StepReport report;
  if (options.max_gradient_norm > 0) report.gradient_norm = *norm;
  ++progress_.steps;
  MOE_ASSIGN_OR_RETURN(report.load_ratio, UpdateRouter());
  return report;
}

absl::StatusOr<double> Trainer::UpdateRouter() {
  if (std::ranges::count(frozen_, "router") == 0)
    return load_.UpdateRouter(layer_);
  const double ratio = load_.window().Ratio();
  load_.ResetWindow();
  return ratio;
}

absl::Status Trainer::SetFrozen(std::vector<std::string> frozen) {
  MOE_ASSIGN_OR_RETURN(AdamW optimizer,
                       AdamW::Create(layer_.parameters(), frozen));
  optimizer.InheritState(std::move(optimizer_));
  optimizer_ = std::move(optimizer);
  frozen_ = std::move(frozen);
  return absl::OkStatus();
}

std::vector<NamedGradient> Trainer::NamedGradients() {
  std::vector<NamedGradient> gradients;
  for (const AdamWState& state : optimizer_.states()) {
    Parameter& parameter = state.parameter();
    gradients.push_back({parameter.spec().name, &parameter,
                         optimizer_.gradients().Of(parameter)});
  }
  return gradients;
}

absl::StatusOr<std::span<float>> Trainer::GradientOf(std::string_view name) {
  MOE_ASSIGN_OR_RETURN(const Parameter* parameter,
                       layer_.parameters().Find(name));
  return optimizer_.gradients().Of(*parameter);
}

}  // namespace moe

#include "moe/layer/branch.h"

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "moe/base/status.h"
#include "moe/device/kernels.h"
#include "moe/device/transfer.h"
#include "moe/layer/routed_experts.h"
#include "moe/parallel/partition.h"
#include "moe/simd/top_k.h"

namespace moe {
namespace {

// Gives its one expert the weight sigmoid(v . x).
class SigmoidSwitch final : public Router {
 public:
  SigmoidSwitch() { gating_ = {.score = Score::kSigmoid, .normalize = false}; }
};

template <typename Interface>
absl::StatusOr<typename Registry<Interface>::Factory> FindPlugin(
    const std::string& section, const std::string& type) {
  const auto entry = Registry<Interface>::Global().Find(type);
  MOE_RETURN_IF_ERROR(Within(section + ".type", entry.status()));
  return entry->create;
}

// Each rank counts its tokens from 0, and must not give them the same noise.
int64_t NoiseSeed(const LayerConfig& config, const Partition* partition) {
  const int64_t rank = partition == nullptr ? 0 : partition->ranks().rank();
  return config.seed ^ rank << 32;
}

// A plugin may set any.
absl::Status CheckGroups(const GroupLimit& groups, int64_t experts,
                         int64_t top_k) {
  if (!groups.limits() ||
      (groups.count <= kMostGroups && experts % groups.count == 0 &&
       groups.top >= 1 && experts / groups.count * groups.kept >= top_k)) {
    return absl::OkStatus();
  }
  return Invalid("gating_.groups is {", groups.count, ", ", groups.kept, ", ",
                 groups.top, "}, but must divide the ", experts,
                 " experts into at most ", kMostGroups, " groups, keep ", top_k,
                 " experts or more, and score at least one of each group");
}

Json::Value SharedOptions(const LayerConfig& config) {
  const SharedExpertsConfig& shared = config.shared_experts;
  Json::Value options = shared.type ? Json::Value() : config.experts.options;
  for (const std::string& key : shared.options.getMemberNames())
    options[key] = shared.options[key];
  return options;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Branch>> Branch::Routed(
    const LayerConfig& config, const Backend& backend,
    ParameterSet& parameters) {
  auto branch = std::make_unique<Branch>();
  MOE_ASSIGN_OR_RETURN(const auto new_router,
                       FindPlugin<Router>("router", config.router.type));
  Options routing = PluginOptions("router", config.router.options);
  Router::Setup router{config.routing_choices(), config.router.top_k, routing,
                       parameters, config.d_model};
  const int64_t first_own = parameters.size();
  std::unique_ptr<Router> plugin = new_router(router);
  std::vector<const Parameter*> own;
  for (int64_t i = first_own; i < parameters.size(); ++i) {
    if (parameters[i].spec().trainable) own.push_back(&parameters[i]);
  }
  branch->router_ = std::make_unique<RouterStage>(
      RouterStageSetup{"router", config.d_model, router.experts, router.top_k,
                       routing, backend, parameters, config.router.type,
                       NoiseSeed(config, parameters.partition()),
                       router.projections, own},
      std::move(plugin));
  MOE_RETURN_IF_ERROR(routing.Finish());
  MOE_RETURN_IF_ERROR(
      Within("the router " + config.router.type,
             CheckGroups(branch->router_->router().gating().groups,
                         router.experts, router.top_k)));

  MOE_ASSIGN_OR_RETURN(const auto new_experts,
                       FindPlugin<Expert>("experts", config.experts.type));
  Options options = PluginOptions("experts", config.experts.options);
  branch->experts_ = CreateRoutedExperts(config.experts, new_experts,
                                         {.prefix = "experts",
                                          .count = config.experts.count,
                                          .d_model = config.d_model,
                                          .hidden = config.experts.hidden,
                                          .weights = config.experts.weights,
                                          .routed = true,
                                          .options = options,
                                          .backend = backend,
                                          .parameters = parameters});
  MOE_RETURN_IF_ERROR(options.Finish());
  return branch;
}

absl::StatusOr<std::unique_ptr<Branch>> Branch::Shared(
    const LayerConfig& config, const Backend& backend,
    ParameterSet& parameters) {
  const SharedExpertsConfig& shared = config.shared_experts;
  auto branch = std::make_unique<Branch>();
  MOE_ASSIGN_OR_RETURN(
      const auto new_experts,
      FindPlugin<Expert>("shared_experts",
                         shared.type.value_or(config.experts.type)));
  Options options = PluginOptions("shared_experts", SharedOptions(config));
  Expert::Setup setup{
      .prefix = "shared_experts",
      .count = 1,
      .d_model = config.d_model,
      .hidden = shared.count * shared.hidden.value_or(config.experts.hidden),
      .weights = shared.weights.value_or(config.experts.weights),
      .routed = false,
      .options = options,
      .backend = backend,
      .parameters = parameters};
  branch->experts_ = new_experts(setup);
  MOE_RETURN_IF_ERROR(options.Finish());
  if (shared.gated) {
    Options none("shared_gate", Json::Value());
    branch->router_ = std::make_unique<RouterStage>(
        RouterStageSetup{"shared_gate", config.d_model, 1, 1, none, backend,
                         parameters},
        std::make_unique<SigmoidSwitch>());
  }
  return branch;
}

absl::StatusOr<BranchRecord> Branch::Forward(Context& context,
                                             const Batch& batch, Tensor y,
                                             const RecordMemory& keep,
                                             SavedTensors* saved) const {
  BranchRecord record;
  if (router_ == nullptr) {
    record.plan = Plan::Dense(batch.x.rows, keep.work);
  } else {
    MOE_ASSIGN_OR_RETURN(record.router, router_->Forward(context, batch, keep));
    record.plan = PlanOf(context, record.router, keep);
  }
  MOE_RETURN_IF_ERROR(
      experts_->Forward(context, record.plan, batch.x, y, saved));
  return record;
}

Plan Branch::PlanOf(Context& context, const RouterRecord& record,
                    const RecordMemory& keep) const {
  const int64_t experts = router_->experts();
  if (record.has_slots())
    return KernelsOf(context)->Sort(context, record.slots, experts, keep.work);
  return Upload(
      context,
      Plan::FromRouting(context.host(), record.routing, experts, keep.host),
      keep.work);
}

absl::Status Branch::Backward(Context& context, const Batch& batch,
                              const BranchRecord& record,
                              const SavedTensors& saved, ConstTensor grad_y,
                              RouterBackward flow, Gradients& gradients) const {
  const Arena::Scope scope(context.scratch());
  const bool through_router =
      router_ != nullptr && (flow.grad_x.present() || router_->HasLoss(batch) ||
                             router_->HasTrackedParameter(gradients));
  const std::span<float> grad_weights = context.scratch().Allocate<float>(
      through_router ? std::ssize(record.plan.row_of_assignment) : 0);
  MOE_RETURN_IF_ERROR(BackwardExperts(context, batch.x, record.plan, saved,
                                      grad_y, flow.grad_x, grad_weights,
                                      gradients));
  if (!through_router) return absl::OkStatus();
  flow.grad_weights = grad_weights;
  return router_->Backward(context, batch, record.router, flow, gradients);
}

absl::Status Branch::BackwardExperts(Context& context, ConstTensor x,
                                     const Plan& plan,
                                     const SavedTensors& saved,
                                     ConstTensor grad_y, Tensor grad_x,
                                     std::span<float> grad_weights,
                                     Gradients& gradients) const {
  const Arena::Scope scope(context.scratch());
  const std::span<float> by_row =
      context.scratch().Allocate<float>(grad_weights.empty() ? 0 : plan.rows());
  MOE_RETURN_IF_ERROR(experts_->Backward(context, plan, x, saved, grad_y,
                                         grad_x, by_row, gradients));
  KernelsOf(context)->CopyRows(
      context, {by_row.data(), std::ssize(by_row), 1}, plan.row_of_assignment,
      {grad_weights.data(), std::ssize(grad_weights), 1});
  return absl::OkStatus();
}

}  // namespace moe

// The parts of MoELayer that build it from a config.

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "moe/base/memory.h"
#include "moe/base/random.h"
#include "moe/base/status.h"
#include "moe/layer/branch.h"
#include "moe/layer/layer.h"
#include "moe/layer/on_ranks.h"

namespace moe {
namespace {

// At least: a backend may pad its matrices.
double BytesOnHost(const ParameterSet& parameters) {
  double bytes = 0;
  for (int64_t i = 0; i < parameters.size(); ++i) {
    if (!parameters[i].LivesOnDevice()) bytes += parameters[i].spec().bytes();
  }
  return bytes;
}

}  // namespace

MoELayer::MoELayer() = default;
MoELayer::MoELayer(MoELayer&&) noexcept = default;
MoELayer& MoELayer::operator=(MoELayer&&) noexcept = default;
MoELayer::~MoELayer() = default;

absl::StatusOr<MoELayer> MoELayer::Compose(
    const LayerConfig& config, std::shared_ptr<const Partition> partition,
    const ParameterSet* base) {
  static std::atomic<uint64_t> layers_made = 0;
  MoELayer layer;
  layer.id_ = ++layers_made;
  layer.parameters_ = ParameterSet(std::move(partition));
  layer.parameters_.ShareWith(base);
  // A struct gets the same checks as a file.
  for (const Json::Value* options :
       {&config.router.options, &config.experts.options,
        &config.shared_experts.options, &config.backend.options}) {
    MOE_RETURN_IF_ERROR(Options("options", *options).status());
  }
  MOE_ASSIGN_OR_RETURN(layer.config_, LayerConfig::FromJson(config.ToJson()));

  MOE_ASSIGN_OR_RETURN(layer.backend_, NewBackend(layer.config_.backend));
  MOE_ASSIGN_OR_RETURN(
      layer.routed_,
      Branch::Routed(layer.config_, *layer.backend_, layer.parameters_));
  if (layer.config_.shared_experts.count > 0) {
    MOE_ASSIGN_OR_RETURN(
        layer.shared_,
        Branch::Shared(layer.config_, *layer.backend_, layer.parameters_));
  } else if (config.shared_experts.type ||
             !config.shared_experts.options.empty()) {
    // A section that is switched off is checked all the same.
    LayerConfig with_one = layer.config_;
    with_one.shared_experts.type = config.shared_experts.type;
    with_one.shared_experts.count = 1;
    ParameterSet unused;
    MOE_RETURN_IF_ERROR(
        Branch::Shared(with_one, *layer.backend_, unused).status());
  }
  layer.parameters_.ShareWith(nullptr);
  return layer;
}

absl::StatusOr<MoELayer> MoELayer::ComposePart(const LayerConfig& config,
                                               const Parallelism& parallelism) {
  MOE_ASSIGN_OR_RETURN(MoELayer whole, Compose(config));
  if (parallelism.ranks == nullptr) return whole;
  MOE_ASSIGN_OR_RETURN(
      const std::shared_ptr<const Partition> partition,
      AgreeOnPartition(whole.config_, whole.router().gating().groups,
                       parallelism));
  MOE_ASSIGN_OR_RETURN(MoELayer part, Compose(config, partition));
  part.parameters_.MarkHeld(partition->held());
  MOE_RETURN_IF_ERROR(CheckDivisible(whole.parameters_, part.parameters_));
  return part;
}

absl::Status MoELayer::Place() {
  MOE_ASSIGN_OR_RETURN(Device * device, backend_->OpenDevice());
  if (device == nullptr) return absl::OkStatus();
  device_ = dynamic_cast<Accelerator*>(device);
  if (device_ == nullptr) {
    return Invalid("backend.type: the device of \"", config_.backend.type,
                   "\" must be an Accelerator, of moe/device/accelerator.h");
  }
  const auto refuse = [&](std::string_view section, std::string_view type) {
    return absl::UnimplementedError(absl::StrCat(
        section, ".type: the expert \"", type,
        "\" works in main memory, so it cannot run on the backend \"",
        config_.backend.type, "\""));
  };
  if (!routed_->experts().RunsOnDevices())
    return refuse("experts", config_.experts.type);
  if (shared_ && !shared_->experts().RunsOnDevices()) {
    return refuse("shared_experts", config_.shared_experts.type.value_or(""));
  }
  parameters_.PlaceOn(device_);
  return absl::OkStatus();
}

absl::StatusOr<MoELayer> MoELayer::Create(Context& context,
                                          const LayerConfig& config,
                                          Initializer initialize,
                                          const Parallelism& parallelism) {
  absl::StatusOr<MoELayer> created =
      CatchFailures([&]() -> absl::StatusOr<MoELayer> {
        MOE_ASSIGN_OR_RETURN(MoELayer layer, ComposePart(config, parallelism));
        MOE_RETURN_IF_ERROR(layer.Place());
        MOE_RETURN_IF_ERROR(
            CheckMemory("the layer", BytesOnHost(layer.parameters_)));
        for (int64_t i = 0; i < layer.parameters_.size(); ++i) {
          Parameter& parameter = layer.parameters_[i];
          const absl::Status status = initialize(context.host(), parameter);
          if (absl::IsResourceExhausted(status)) {
            return Within("a layer of " + BytesText(layer.Summary().bytes) +
                              ", before the backend pads it",
                          status);
          }
          MOE_RETURN_IF_ERROR(status);
          if (!parameter.has_values())
            return Invalid(parameter.spec().name, " was given no value");
        }
        MOE_RETURN_IF_ERROR(CheckCopiesAgree(layer.parameters_));
        return layer;
      });
  MOE_RETURN_IF_ERROR(parallelism.Report(created.status()));
  return created;
}

absl::StatusOr<MoELayer> MoELayer::Create(Context& context,
                                          const LayerConfig& config,
                                          const Parallelism& parallelism) {
  return Create(
      context, config,
      [&](Context& host, Parameter& parameter) {
        return parameter.Initialize(host, RandomKey(config.seed));
      },
      parallelism);
}

absl::StatusOr<MoELayer> MoELayer::Create(const LayerConfig& config,
                                          Initializer initialize,
                                          const Parallelism& parallelism) {
  Context context(config.backend.threads);
  return Create(context, config, initialize, parallelism);
}

absl::StatusOr<MoELayer> MoELayer::Create(const LayerConfig& config,
                                          const Parallelism& parallelism) {
  Context context(config.backend.threads);
  return Create(context, config, parallelism);
}

absl::StatusOr<MoELayer> MoELayer::CreateEmpty(const LayerConfig& config,
                                               const Parallelism& parallelism) {
  absl::StatusOr<MoELayer> created =
      CatchFailures([&]() -> absl::StatusOr<MoELayer> {
        MOE_ASSIGN_OR_RETURN(MoELayer layer, ComposePart(config, parallelism));
        MOE_RETURN_IF_ERROR(layer.Place());
        return layer;
      });
  MOE_RETURN_IF_ERROR(parallelism.Report(created.status()));
  return created;
}

absl::StatusOr<MoELayer> MoELayer::WithOptions(const Json::Value& experts) {
  return CatchFailures([&]() -> absl::StatusOr<MoELayer> {
    if (partition() != nullptr)
      return Invalid("a layer on several ranks cannot share its weights");
    MOE_RETURN_IF_ERROR(Options("experts", experts).status());
    LayerConfig config = config_;
    for (const std::string& key : experts.getMemberNames())
      config.experts.options[key] = experts[key];
    MOE_ASSIGN_OR_RETURN(MoELayer layer,
                         Compose(config, nullptr, &parameters_));
    MOE_RETURN_IF_ERROR(layer.Place());
    if (layer.device_ != device_)
      return Invalid("the layer's own device must be the current one");
    return layer;
  });
}

absl::StatusOr<MoELayer> MoELayer::FromJson(std::string_view config) {
  MOE_ASSIGN_OR_RETURN(const LayerConfig parsed, LayerConfig::FromText(config));
  return Create(parsed);
}

absl::StatusOr<LayerSummary> MoELayer::Describe(const LayerConfig& config) {
  MOE_ASSIGN_OR_RETURN(const MoELayer layer, Compose(config));
  return layer.Summary();
}

std::vector<OptionInfo> MoELayer::CommonRouterOptions(const Backend& backend) {
  Options options("router", {});
  ParameterSet parameters;
  const RouterStage stage({"router", 1, 1, 1, options, backend, parameters},
                          std::make_unique<Router>());
  return {options.declared().begin(), options.declared().end()};
}

LayerSummary MoELayer::Summary() const {
  LayerSummary summary{parameters_.Specs()};
  const int64_t experts = config_.experts.count;
  for (ParameterSpec& spec : summary.parameters) {
    if (!spec.held.empty()) spec.shape.front() = experts;
    spec.held.clear();
    summary.bytes += spec.bytes();
    if (!spec.trainable) continue;
    summary.total_parameters += spec.size();
    summary.active_parameters +=
        spec.per_expert ? spec.size() / experts * std::min(top_k(), experts)
                        : spec.size();
  }
  return summary;
}

}  // namespace moe

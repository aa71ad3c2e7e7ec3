#include "moe/layer/gate.h"

#include <algorithm>
#include <cstdint>
#include <memory>
#include <numeric>
#include <span>
#include <utility>

#include "moe/base/status.h"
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

template <typename T>
std::span<T> RowOf(std::span<T> values, std::span<const int64_t> offsets,
                   int64_t token) {
  return values.subspan(offsets[token], offsets[token + 1] - offsets[token]);
}

}  // namespace

Gate::Gate(const GateSetup& setup, std::unique_ptr<Router> router)
    : experts_(setup.experts),
      top_k_(setup.top_k),
      router_(std::move(router)),
      gating_(ReadWeightOptions(setup.options, router_->gating())),
      projection_(setup, setup.experts) {
  if (gating_.selection_bias) {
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
                                         Arena& keep) const {
  const Tensor logits =
      keep.AllocateTensor(DType::kF32, batch.x.rows, experts_);
  MOE_RETURN_IF_ERROR(projection_.Forward(context, batch.x, logits));
  MOE_ASSIGN_OR_RETURN(const Routing routing,
                       Route(context, batch, logits, keep));
  return GateRecord{logits, routing};
}

absl::StatusOr<Routing> Gate::Route(Context& context, const Batch& batch,
                                    ConstTensor logits, Arena& keep) const {
  const int64_t top_k = batch.top_k == 0 ? top_k_ : batch.top_k;
  if (top_k < 1 || top_k > Reachable()) {
    return Invalid("the batch's top_k is ", top_k, ", but must be from 1 to ",
                   Reachable());
  }
  const int64_t tokens = logits.rows;
  const Routing* replay = batch.replay;
  const std::span<int64_t> offsets = keep.Allocate<int64_t>(tokens + 1);
  for (int64_t t = 0; t <= tokens; ++t)
    offsets[t] = replay != nullptr ? replay->offsets[t] : t * top_k;
  const std::span<int32_t> experts = keep.Allocate<int32_t>(offsets.back());
  const std::span<float> weights = keep.Allocate<float>(offsets.back());
  if (replay != nullptr) std::ranges::copy(replay->experts, experts.begin());

  const PerWorker<float> scratch(context, experts_);
  const auto bias = selection_bias_ != nullptr ? selection_bias_->values()
                                               : std::span<const float>();
  const bool narrow = batch.x.type == DType::kBF16;
  context.ForRanges(
      tokens, kCostPerExpert * experts_,
      [&](int64_t begin, int64_t end, int worker) {
        for (int64_t token = begin; token < end; ++token) {
          const std::span<const float> z(logits.Row(token), experts_);
          const std::span<int32_t> chosen = RowOf(experts, offsets, token);
          const std::span<float> shares = RowOf(weights, offsets, token);
          if (replay == nullptr)
            ChooseExperts(gating_, z, bias, chosen, scratch[worker]);
          ComputeShares(gating_, z, chosen, shares, scratch[worker]);
          for (size_t i = 0; i < chosen.size(); ++i) {
            shares[i] *= ScaleOf(chosen[i]);
            if (narrow)
              shares[i] = hwy::F32FromBF16(hwy::BF16FromF32(shares[i]));
          }
        }
      });
  return Routing{offsets, experts, weights};
}

absl::Status Gate::Backward(Context& context, const Batch& batch,
                            const GateRecord& record,
                            std::span<const float> grad_weights,
                            ConstTensor extra_grad_logits, Tensor grad_x,
                            Gradients& gradients) const {
  Arena& arena = context.scratch();
  const Arena::Scope scope(arena);
  const Routing& routing = record.routing;
  const Tensor grad_logits =
      arena.AllocateTensor(DType::kF32, batch.x.rows, experts_);
  const std::span<float> all_shares =
      arena.Allocate<float>(routing.assignments());
  const std::span<float> grad_shares =
      arena.Allocate<float>(routing.assignments());
  const PerWorker<float> scratch(context, experts_);
  context.ForRanges(
      batch.x.rows, kCostPerExpert * experts_,
      [&](int64_t begin, int64_t end, int worker) {
        for (int64_t i = routing.offsets[begin]; i < routing.offsets[end];
             ++i) {
          grad_shares[i] = grad_weights[i] * ScaleOf(routing.experts[i]);
        }
        for (int64_t token = begin; token < end; ++token) {
          const std::span<const float> z(record.logits.Row(token), experts_);
          const std::span<float> grad_z(grad_logits.Row(token), experts_);
          if (extra_grad_logits.present()) {
            std::copy_n(extra_grad_logits.Row(token), experts_, grad_z.begin());
          } else {
            std::ranges::fill(grad_z, 0.0F);
          }
          const std::span<const int32_t> chosen = routing.ExpertsOf(token);
          const std::span<float> shares =
              RowOf(all_shares, routing.offsets, token);
          const bool divided =
              ComputeShares(gating_, z, chosen, shares, scratch[worker]);
          SharesBackward(gating_, z, chosen, shares, divided,
                         RowOf(grad_shares, routing.offsets, token), grad_z,
                         scratch[worker]);
        }
      });
  if (gradients.Tracks(expert_scale_)) {
    const std::span<float> grad_scale = gradients.Of(*expert_scale_);
    for (int64_t i = 0; i < routing.assignments(); ++i) {
      grad_scale[routing.experts[i]] +=
          grad_weights[i] * gating_.scale * all_shares[i];
    }
  }
  return projection_.Backward(context, batch.x, record.logits, grad_logits,
                              grad_x, gradients);
}

bool Gate::HasTrackedParameter(const Gradients& gradients) const {
  return projection_.HasTrackedParameter(gradients) ||
         gradients.Tracks(expert_scale_);
}

absl::Status Gate::Update(std::span<const int64_t> load, int64_t /*tokens*/) {
  if (std::ssize(load) != experts_) {
    return Invalid("the load has ", load.size(), " counts, but there are ",
                   experts_, " experts");
  }
  if (selection_bias_ == nullptr) return absl::OkStatus();
  const int64_t total = std::reduce(load.begin(), load.end());
  const std::span<float> bias = selection_bias_->mutable_values();
  for (int64_t e = 0; e < experts_; ++e) {
    if (load[e] * experts_ < total) bias[e] += gating_.bias_update_rate;
    if (load[e] * experts_ > total) bias[e] -= gating_.bias_update_rate;
  }
  return absl::OkStatus();
}

int64_t Gate::Reachable() const {
  const GroupLimit& groups = gating_.groups;
  return groups.limits() ? experts_ / groups.count * groups.kept : experts_;
}

float Gate::ScaleOf(int32_t expert) const {
  return expert_scale_ == nullptr
             ? gating_.scale
             : gating_.scale * expert_scale_->values()[expert];
}

}  // namespace moe

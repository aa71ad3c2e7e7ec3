// A router with the steps around it: project, choose, weigh, drop. The stage
// owns the derivative of each step, and the options that every router has.

#ifndef MOE_LAYER_ROUTER_STAGE_H_
#define MOE_LAYER_ROUTER_STAGE_H_

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "moe/base/context.h"
#include "moe/layer/records.h"
#include "moe/layer/router_projection.h"
#include "moe/parallel/ranks.h"
#include "moe/plugin/router.h"
#include "moe/routing/batch.h"
#include "moe/routing/capacity.h"
#include "moe/routing/gate_math.h"
#include "moe/routing/routing.h"
#include "moe/routing/selection.h"

namespace moe {

// The gradients that reach a router, and where those that leave it go.
struct RouterBackward {
  // Of the routing's weights, on the context's side.
  std::span<const float> grad_weights;
  // The rest may be absent. A further gradient of the logits, on either side,
  ConstTensor grad_logits;
  float loss_weight = 1;  // and that of the router's own loss.
  // Results on the context's side, which start at zero.
  Tensor grad_x;
  Tensor grad_given_logits;
};

class RouterStage {
 public:
  // `router` has read its own options from `setup.options`.
  RouterStage(const RouterStageSetup& setup, std::unique_ptr<Router> router);

  // `batch` has no padding. The record's memory comes from `keep`, which may be
  // the context's scratch: the caller's scope gives everything back. A router
  // that its Gating describes in full fills slots, on the context's side. Any
  // other makes a ragged routing, on the host.
  //
  // `logits`, if present, are used instead of the router's own. They are on the
  // context's side, and outlive the record. The batch then needs no input:
  // without one, the projections are zero.
  absl::StatusOr<RouterRecord> Forward(Context& context, const Batch& batch,
                                       const RecordMemory& keep,
                                       ConstTensor logits = {}) const;

  // If the router has a loss, all ranks call it together.
  absl::Status Backward(Context& context, const Batch& batch,
                        const RouterRecord& record, const RouterBackward& flow,
                        Gradients& gradients) const;

  // Whether the router has a loss of its own on this batch.
  bool HasLoss(const Batch& batch) const {
    return router_->traits().has_loss && batch.mode == Mode::kTraining;
  }
  // This rank's part of that loss, on the host. All ranks call it together.
  // Adds to `grad` unless that is null.
  absl::StatusOr<double> Loss(Context& context, const Batch& batch,
                              const RouterRecord& record,
                              const RouterGradients* grad) const;

  bool HasTrackedParameter(const Gradients& gradients) const;

  // As MoELayer::UpdateRouter.
  absl::Status Update(std::span<const int64_t> load, int64_t tokens,
                      std::span<const int64_t> observed);

  const Router& router() const { return *router_; }
  int64_t experts() const { return experts_; }

 private:
  struct GradientMemory;

  static constexpr int kNone = -1;

  void AddProjections(const RouterStageSetup& setup);
  absl::Status Check(const Batch& batch) const;
  // Fills in the record's products.
  absl::Status Project(Context& context, const Batch& batch,
                       ConstTensor given_logits, RouterRecord& record,
                       const RecordMemory& keep) const;

  bool FillsSlots(const Batch& batch) const;
  TopKRule RuleFor(const Context& context, const Batch& batch,
                   ConstTensor logits) const;
  SlotRouting FillSlots(Context& context, const Batch& batch,
                        ConstTensor logits, Arena& keep) const;

  // The rest is for ragged routings, with the host's context.

  // Fills in what the router reads. `context` is the layer's own.
  void Fetch(Context& context, const Batch& batch, RouterRecord& record,
             Arena& keep) const;
  // Fills in the rest of the record.
  absl::Status Decide(Context& context, const Batch& batch,
                      RouterRecord& record, Arena& keep) const;
  std::span<const int64_t> Observe(Context& context, const RouterInput& input,
                                   const Routing& chosen, Arena& keep) const;

  // Its backward pass, in router_backward.cc. Results are in scratch memory.
  GradientMemory NewGradients(Context& context, int64_t tokens) const;
  absl::Status BackwardOnHost(Context& context, const Batch& batch,
                              const RouterRecord& record,
                              const RouterBackward& flow,
                              Gradients& gradients) const;
  void DecideBackward(Context& context, const Batch& batch,
                      const RouterRecord& record,
                      std::span<const float> grad_weights,
                      const RouterGradients& grad, Tensor grad_scales) const;
  absl::Status AddOwnGradients(const RouterGradients& grad, bool expected,
                               Gradients& gradients) const;
  void AddScaleGradient(Context& context, ConstTensor grad_scales,
                        Gradients& gradients) const;
  // `context` is the layer's own.
  absl::Status ProjectBackward(Context& context, const Batch& batch,
                               const RouterRecord& record,
                               const RouterGradients& grad,
                               const RouterBackward& flow,
                               Gradients& gradients) const;

  // These two choose and weigh: by the description alone, and by the router.
  Routing ChooseTopK(Context& context, const Batch& batch, ConstTensor logits,
                     Arena& keep) const;
  absl::StatusOr<Routing> AskRouter(Context& context, const RouterInput& input,
                                    const Batch& batch, Arena& keep) const;
  absl::StatusOr<Routing> Select(Context& context, const RouterInput& input,
                                 Arena& keep) const;

  // Its `next_state` is a new copy in `arena`.
  RouterInput InputFor(const Batch& batch, const RouterRecord& record,
                       Arena& arena) const;
  const RouterTraits& traits() const { return router_->traits(); }
  const Gating& gating() const { return router_->gating(); }
  int64_t TopKOf(const Batch& batch) const {
    return batch.top_k == 0 ? top_k_ : batch.top_k;
  }
  // The experts that a token can reach, which is the most that K can be.
  int64_t Reachable() const;

  int64_t d_model_;
  int64_t experts_;
  int64_t top_k_;
  std::string router_name_;
  RandomKey key_;
  Ranks* ranks_;
  std::unique_ptr<Router> router_;
  // The router again, if it is of these classes.
  const SelectingRouter* selecting_;
  const WeighingRouter* weighing_;
  const Scorer* scorer_;
  Observer* observer_;
  std::vector<const Parameter*> own_parameters_;
  std::vector<RouterProjection> projections_;
  // The projections that are RouterInput::logits and ::extra_logits.
  int logits_index_ = kNone;
  int extra_index_ = kNone;
  Capacity capacity_;
  HostParameter* selection_bias_ = nullptr;
  const HostParameter* expert_scale_ = nullptr;
};

}  // namespace moe

#endif  // MOE_LAYER_ROUTER_STAGE_H_

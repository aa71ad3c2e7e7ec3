// A router with the steps around it: project, choose, weigh, drop. The stage
// owns the derivative of each step, and the options that every router has.

#ifndef MOE_LAYER_ROUTER_STAGE_H_
#define MOE_LAYER_ROUTER_STAGE_H_

#include <cstdint>
#include <memory>
#include <span>
#include <string>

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

class RouterStage {
 public:
  // `router` has read its own options from `setup.options`.
  RouterStage(const RouterStageSetup& setup, std::unique_ptr<Router> router);

  // `batch` has no padding. The record's memory comes from `keep`, which may be
  // the context's scratch: the caller's scope gives everything back. A router
  // that its Gating describes in full fills slots, on the context's side. Any
  // other makes a ragged routing, on the host.
  absl::StatusOr<RouterRecord> Forward(Context& context, const Batch& batch,
                                       const RecordMemory& keep) const;

  // `grad_weights` is that of the routing's weights. `extra_grad_logits` and
  // `grad_x` may be absent.
  absl::Status Backward(Context& context, const Batch& batch,
                        const RouterRecord& record,
                        std::span<const float> grad_weights,
                        ConstTensor extra_grad_logits, Tensor grad_x,
                        Gradients& gradients) const;

  // Whether the router has a loss of its own on this batch.
  bool HasLoss(const Batch& batch) const {
    return router_->traits().has_loss && batch.mode == Mode::kTraining;
  }
  // This rank's part of that loss, on the host. All `ranks`, if there are any,
  // call it together. Adds to `grad_logits` if it is present.
  absl::StatusOr<double> Loss(Context& context, const RouterRecord& record,
                              Ranks* ranks, Tensor grad_logits) const;

  bool HasTrackedParameter(const Gradients& gradients) const;

  // As MoELayer::UpdateRouter.
  absl::Status Update(std::span<const int64_t> load, int64_t tokens);

  const Router& router() const { return *router_; }
  int64_t experts() const { return experts_; }

  // The steps of Forward after the projection, for the logits that it is given.
  // Any extra logits are zero.
  absl::StatusOr<Routing> Route(Context& context, const Batch& batch,
                                ConstTensor logits, Arena& keep) const;

 private:
  bool FillsSlots(const Batch& batch) const;
  TopKRule RuleFor(const Context& context, const Batch& batch,
                   ConstTensor logits) const;
  SlotRouting FillSlots(Context& context, const Batch& batch,
                        ConstTensor logits, Arena& keep) const;

  // The rest is for ragged routings, with the host's context.

  // Fills in the rest of a record that has its logits.
  absl::Status Decide(Context& context, const Batch& batch,
                      RouterRecord& record, Arena& keep) const;
  // Its backward pass, as WeightsBackward.
  void DecideBackward(Context& context, const Batch& batch,
                      const RouterRecord& record,
                      std::span<const float> grad_weights,
                      const LogitGradients& grad, Tensor grad_scales) const;

  // These two choose and weigh: by the description alone, and by the router.
  Routing ChooseTopK(Context& context, const Batch& batch, ConstTensor logits,
                     Arena& keep) const;
  absl::StatusOr<Routing> AskRouter(Context& context, const RouterInput& input,
                                    const Batch& batch, Arena& keep) const;
  absl::StatusOr<Routing> Select(Context& context, const RouterInput& input,
                                 Arena& keep) const;

  RouterInput InputFor(const Batch& batch, const RouterRecord& record) const;
  const Gating& gating() const { return router_->gating(); }
  int64_t TopKOf(const Batch& batch) const {
    return batch.top_k == 0 ? top_k_ : batch.top_k;
  }
  absl::Status CheckTopK(const Batch& batch) const;
  // The experts that a token can reach, which is the most that K can be.
  int64_t Reachable() const;

  int64_t experts_;
  int64_t top_k_;
  std::string router_name_;
  RandomKey key_;
  const Backend& backend_;
  std::unique_ptr<Router> router_;
  // The router again, if it is of these classes.
  const SelectingRouter* selecting_;
  const WeighingRouter* weighing_;
  RouterProjection projection_;
  Capacity capacity_;
  Linear extra_projection_;
  HostParameter* selection_bias_ = nullptr;
  const HostParameter* expert_scale_ = nullptr;
};

}  // namespace moe

#endif  // MOE_LAYER_ROUTER_STAGE_H_

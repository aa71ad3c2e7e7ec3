// A router with the steps around it: project, choose, weigh, drop. The gate
// owns the derivative of each step, and the options that every router has.

#ifndef MOE_LAYER_GATE_H_
#define MOE_LAYER_GATE_H_

#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "moe/base/context.h"
#include "moe/layer/router_projection.h"
#include "moe/plugin/router.h"
#include "moe/routing/batch.h"
#include "moe/routing/capacity.h"
#include "moe/routing/routing.h"
#include "moe/routing/selection.h"

namespace moe {

struct DeviceGate;

// Where the record of a pass is kept. On the host the two are one arena.
struct RecordMemory {
  Arena& host;
  Arena& work;  // On the side that the layer runs on.
};

// Views of what one forward pass computed.
struct GateRecord {
  bool stayed_on_device() const { return slots.slots > 0; }

  ConstTensor projected;  // The logits, on the side that the layer runs on.
  SlotRouting slots;

  // In main memory, and empty if the routing stayed on its device.
  ConstTensor logits;
  ConstTensor extra_logits;
  ConstTensor scores;  // Only of a SelectingRouter.
  Routing choices;
  Routing routing;  // The choices that were not dropped.
  // With a capacity, where each of the routing's assignments is in `choices`.
  std::span<const int64_t> origins;
};

class Gate {
 public:
  // `router` has read its own options from `setup.options`.
  Gate(const GateSetup& setup, std::unique_ptr<Router> router);

  // `batch` has no padding. The record's memory comes from `keep`, which may be
  // the context's scratch: the caller's scope gives everything back. On a
  // device, a router that its Gating describes in full stays there; any other
  // decides on the host.
  absl::StatusOr<GateRecord> Forward(Context& context, const Batch& batch,
                                     const RecordMemory& keep) const;

  // `grad_weights` is that of the routing's weights. `extra_grad_logits` and
  // `grad_x` may be absent.
  absl::Status Backward(Context& context, const Batch& batch,
                        const GateRecord& record,
                        std::span<const float> grad_weights,
                        ConstTensor extra_grad_logits, Tensor grad_x,
                        Gradients& gradients) const;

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
  // Fills in the rest of a record that has its logits.
  absl::Status Decide(Context& context, const Batch& batch, GateRecord& record,
                      Arena& keep) const;
  // Its backward pass. Both results are in scratch memory.
  LogitGradients DecideBackward(Context& context, const Batch& batch,
                                const GateRecord& record,
                                std::span<const float> grad_weights,
                                ConstTensor extra_grad_logits,
                                Gradients& gradients) const;

  bool StaysOnDevice(const Context& context, const Batch& batch) const;
  DeviceGate DescribeFor(const Context& context, const Batch& batch,
                         ConstTensor logits) const;
  SlotRouting DecideOnDevice(Context& context, const Batch& batch,
                             ConstTensor logits, Arena& keep) const;
  LogitGradients DecideBackwardOnDevice(Context& context, const Batch& batch,
                                        const GateRecord& record,
                                        std::span<const float> grad_weights,
                                        ConstTensor extra_grad_logits,
                                        Gradients& gradients) const;

  // These two choose and weigh: by the description alone, and by the router.
  Routing ChooseTopK(Context& context, const RouterInput& input,
                     const Batch& batch, Arena& keep) const;
  absl::StatusOr<Routing> AskRouter(Context& context, const RouterInput& input,
                                    const Batch& batch, Arena& keep) const;
  absl::StatusOr<Routing> Select(Context& context, const RouterInput& input,
                                 Arena& keep) const;
  // Turns shares into weights for an input of type `type`.
  void Scale(DType type, std::span<const int32_t> experts,
             std::span<float> shares) const;

  // Writes the choices' `shares` and adds to `grad`. Spoils `grad_shares`.
  void SharesAndBackward(Context& context, const RouterInput& input,
                         const Routing& choices, std::span<float> shares,
                         std::span<float> grad_shares,
                         const LogitGradients& grad) const;

  RouterInput InputFor(const Batch& batch, const GateRecord& record) const;
  const Gating& gating() const { return router_->gating(); }
  int64_t TopKOf(const Batch& batch) const {
    return batch.top_k == 0 ? top_k_ : batch.top_k;
  }
  absl::Status CheckTopK(const Batch& batch) const;
  // The experts that a token can reach, which is the most that K can be.
  int64_t Reachable() const;
  float ScaleOf(int32_t expert) const;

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

#endif  // MOE_LAYER_GATE_H_

// One term of a layer's sum: a bank of experts behind a router. The routed
// experts are a branch, and so are the shared ones, whose router is optional.

#ifndef MOE_LAYER_BRANCH_H_
#define MOE_LAYER_BRANCH_H_

#include <cstdint>
#include <memory>
#include <span>

#include "absl/status/statusor.h"
#include "moe/config/config.h"
#include "moe/layer/router_stage.h"
#include "moe/plugin/expert.h"
#include "moe/routing/plan.h"

namespace moe {

class Branch {
 public:
  // These find the config's plugins, which add their parameters.
  static absl::StatusOr<std::unique_ptr<Branch>> Routed(
      const LayerConfig& config, const Backend& backend,
      ParameterSet& parameters);
  static absl::StatusOr<std::unique_ptr<Branch>> Shared(
      const LayerConfig& config, const Backend& backend,
      ParameterSet& parameters);

  // Routes `batch`, which has no padding, and adds the experts' sum to `y`.
  // The record's memory comes from `keep`. `saved` may be null.
  absl::StatusOr<BranchRecord> Forward(Context& context, const Batch& batch,
                                       Tensor y, const RecordMemory& keep,
                                       SavedTensors* saved) const;

  // `flow` has all but the gradient of the weights.
  absl::Status Backward(Context& context, const Batch& batch,
                        const BranchRecord& record, const SavedTensors& saved,
                        ConstTensor grad_y, RouterBackward flow,
                        Gradients& gradients) const;

  // The experts' part of Backward. `grad_weights` is in the routing's order,
  // and may be empty.
  absl::Status BackwardExperts(Context& context, ConstTensor x,
                               const Plan& plan, const SavedTensors& saved,
                               ConstTensor grad_y, Tensor grad_x,
                               std::span<float> grad_weights,
                               Gradients& gradients) const;

  // The plan of a record's routing, on the context's side.
  Plan PlanOf(Context& context, const RouterRecord& record,
              const RecordMemory& keep) const;

  // Null if every token takes the one expert with weight 1.
  RouterStage* router() const { return router_.get(); }
  const Expert& experts() const { return *experts_; }

 private:
  std::unique_ptr<RouterStage> router_;
  std::unique_ptr<Expert> experts_;
};

}  // namespace moe

#endif  // MOE_LAYER_BRANCH_H_

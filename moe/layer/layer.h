// A Mixture-of-Experts layer, composed from the plugins that its config names:
//
//   y = shared(x) + the sum over chosen e of weight_e * expert_e(x)
//
// There is no residual. Const methods are safe to call from many threads at
// once, each with its own Context, Cache and Gradients. They give the same bits
// on every run and for any number of threads, and once the context has seen
// a batch of that size (and a cache, two), Forward allocates nothing.
//
// If the backend runs on a device, a tensor may be in main memory or in the
// device's. A call whose tensors are all there queues its work on the context's
// stream and does not wait; see docs/cuda.md.

#ifndef MOE_LAYER_LAYER_H_
#define MOE_LAYER_LAYER_H_

#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "moe/base/context.h"
#include "moe/base/tensor.h"
#include "moe/config/config.h"
#include "moe/config/options.h"
#include "moe/device/accelerator.h"
#include "moe/layer/cache.h"
#include "moe/parallel/partition.h"
#include "moe/parameters/gradients.h"
#include "moe/parameters/parameter_set.h"
#include "moe/plugin/backend.h"
#include "moe/plugin/expert.h"
#include "moe/plugin/router.h"
#include "moe/routing/batch.h"
#include "moe/routing/routing.h"

namespace moe {

class Branch;

// The size of a layer, which its config alone decides.
struct LayerSummary {
  std::vector<ParameterSpec> parameters;  // Buffers too.
  int64_t total_parameters = 0;           // Trainable values,
  int64_t active_parameters = 0;          // and those that one token uses.
  int64_t bytes = 0;
};

class MoELayer {
 public:
  // Must write the parameter, or return an error.
  using Initializer = absl::FunctionRef<absl::Status(Context&, Parameter&)>;

  // With seeded initial weights. With `parallelism`, the result is this rank's
  // part: all ranks create it together, and make each call that runs experts
  // together, from one thread. Gradients are those of the sum of their losses.
  static absl::StatusOr<MoELayer> Create(const LayerConfig& config,
                                         const Parallelism& parallelism = {});
  static absl::StatusOr<MoELayer> FromJson(std::string_view config);
  // `initialize` is called for each parameter and buffer in turn.
  static absl::StatusOr<MoELayer> Create(const LayerConfig& config,
                                         Initializer initialize,
                                         const Parallelism& parallelism = {});

  // The same two on the caller's threads. Those above start the config's.
  static absl::StatusOr<MoELayer> Create(Context& context,
                                         const LayerConfig& config,
                                         const Parallelism& parallelism = {});
  static absl::StatusOr<MoELayer> Create(Context& context,
                                         const LayerConfig& config,
                                         Initializer initialize,
                                         const Parallelism& parallelism = {});

  // With no memory for weights. It refuses to run until each parameter has been
  // written, or has borrowed its values.
  static absl::StatusOr<MoELayer> CreateEmpty(
      const LayerConfig& config, const Parallelism& parallelism = {});

  // This layer with other options for its experts, such as {"lora_rank": 16}.
  // The two share their weights, but not their adapters, which start empty as
  // in CreateEmpty. What the weights' specs say, such as `frozen`, stays as it
  // was.
  absl::StatusOr<MoELayer> WithOptions(const Json::Value& experts);

  // Checks the whole config, plugin options too, and allocates no weights.
  static absl::StatusOr<LayerSummary> Describe(const LayerConfig& config);

  // The options that a config can give to any router.
  static std::vector<OptionInfo> CommonRouterOptions(const Backend& backend);

  MoELayer(MoELayer&&) noexcept;
  MoELayer& operator=(MoELayer&&) noexcept;
  ~MoELayer();

  // With the threads that the config asks for.
  Context NewContext() const { return Context(config_.backend.threads); }

  // Writes `y`, [T, H], f32 or bf16, which may be the input's memory.
  absl::Status Forward(Context& context, const Batch& batch, Tensor y,
                       Cache* cache = nullptr) const;

  // Routing alone; the result is `cache.routing()`. f32 `logits`, [T, E], take
  // the place of the router's own if they are present. Of an empty layer, only
  // the router's parameters need values.
  absl::Status Route(Context& context, const Batch& batch, Cache& cache,
                     ConstTensor logits = {}) const;

  // From bare f32 `logits`, [T, E] in main memory, to experts and weights. The
  // batch's input is not read. The result's memory comes from `keep`.
  absl::StatusOr<Routing> RouteLogits(Context& context, const Batch& batch,
                                      ConstTensor logits, Arena& keep) const;

  // The routed experts alone, on the caller's routing.
  absl::Status RunExperts(Context& context, ConstTensor x,
                          const Routing& routing, Tensor y,
                          Cache* cache = nullptr) const;

  // The same for [T, K] ids and weights, on either side.
  absl::Status RunExperts(Context& context, ConstTensor x,
                          const SlotRouting& routing, Tensor y,
                          Cache* cache = nullptr) const;

  // The backward pass of the Forward that filled `cache`; it is refused if the
  // weights have changed since. Writes `grad_x` if it is present, and adds to
  // `gradients`. `grad_logits`, if present, is a further f32 gradient of
  // `cache.logits()`, from an auxiliary loss. The gradient of RouterLoss is
  // added with the given weight.
  absl::Status Backward(Context& context, const Cache& cache,
                        ConstTensor grad_y, Tensor grad_x, Gradients& gradients,
                        ConstTensor grad_logits = {},
                        float router_loss_weight = 1) const;

  // The same for RunExperts. Also writes the gradient of the routing's weights,
  // unless `grad_weights` is empty. That of an unused slot is 0.
  absl::Status BackwardExperts(Context& context, const Cache& cache,
                               ConstTensor grad_y, Tensor grad_x,
                               std::span<float> grad_weights,
                               Gradients& gradients) const;

  // The same for Route. `grad_weights` is in the order of `cache.routing()`.
  // Also writes the gradient of the logits that Route was given, if
  // `grad_given_logits` is present.
  absl::Status BackwardRoute(Context& context, const Cache& cache,
                             std::span<const float> grad_weights, Tensor grad_x,
                             Tensor grad_given_logits, Gradients& gradients,
                             ConstTensor grad_logits = {},
                             float router_loss_weight = 1) const;

  // The router's own loss, such as the penalty of `relu`, in the pass that
  // filled `cache`. It is 0 outside training, and for most routers. Ranks call
  // it together, and each gets its own tokens' part.
  absl::StatusOr<double> RouterLoss(Context& context, const Cache& cache) const;

  // Lets the router update its buffers, once a step, from how many of the
  // step's `tokens` each expert got. For a selection bias that is
  // b += rate * sign(mean load - load), compared in integers. `observed` is the
  // sum of the step's Cache::observed.
  absl::Status UpdateRouter(std::span<const int64_t> load, int64_t tokens,
                            std::span<const int64_t> observed = {});

  const LayerConfig& config() const { return config_; }
  // Null if the layer runs on the host.
  Accelerator* device() const { return device_; }
  const Router& router() const;
  // Of the whole layer, even on one of several ranks.
  LayerSummary Summary() const;
  // Null unless the experts are divided among ranks.
  const Partition* partition() const { return parameters_.partition(); }
  // E: what the router chooses among, identity experts included.
  int64_t routing_choices() const { return config_.routing_choices(); }
  int64_t routed_experts() const { return config_.experts.count; }
  int64_t shared_experts() const { return config_.shared_experts.count; }
  int64_t top_k() const { return config_.router.top_k; }

  // Writing a parameter must not overlap any other call.
  ParameterSet& parameters() { return parameters_; }
  const ParameterSet& parameters() const { return parameters_; }

 private:
  struct Call;

  MoELayer();

  // A layer whose parameters have no values yet.
  static absl::StatusOr<MoELayer> Compose(
      const LayerConfig& config,
      std::shared_ptr<const Partition> partition = nullptr,
      const ParameterSet* base = nullptr);
  // The same, for this rank's part.
  static absl::StatusOr<MoELayer> ComposePart(const LayerConfig& config,
                                              const Parallelism& parallelism);

  // Opens the backend's device, if it has one, and puts the parameters there.
  absl::Status Place();

  // Refuses a parameter without values, unless its name has another prefix.
  absl::Status CheckValues(std::string_view prefix) const;
  // Runs a public call's `body` in the context of the side that the layer runs
  // on. Scratch memory is given back however it ends.
  absl::Status Guarded(Context& context,
                       absl::FunctionRef<absl::Status(Context&)> body) const;
  // The same for a call that ranks make together. `needed` is for CheckValues.
  absl::Status Together(Context& context, Gradients* gradients,
                        std::string_view needed,
                        absl::FunctionRef<absl::Status(Context&)> body) const;
  // `batch` with the residency of this layer's experts, if its router asks and
  // it has none.
  Batch WithResidency(Batch batch, Arena& arena) const;
  // Checks `batch` and takes its padding out. Empties `cache`, if there is one.
  absl::StatusOr<Call> Admit(Context& context, const Batch& batch,
                             Cache* cache) const;
  // The rest of RunExperts, once `call` has its routing.
  absl::Status FinishExperts(Context& context, Call& call, Tensor y,
                             Cache* cache) const;
  // Fills `cache`, if there is one, from a call that succeeded.
  void Record(const Call& call, Cache::Pass pass, Cache* cache) const;
  absl::Status CheckOwnCache(const Cache& cache) const;
  absl::Status CheckBackward(const Cache& cache, Cache::Pass pass,
                             ConstTensor grad_y, Tensor grad_x,
                             ConstTensor grad_logits = {}) const;

  LayerConfig config_;
  uint64_t id_ = 0;
  std::unique_ptr<Backend> backend_;
  Accelerator* device_ = nullptr;
  ParameterSet parameters_;
  std::unique_ptr<Branch> routed_;
  std::unique_ptr<Branch> shared_;  // May be null.
};

// MoELayer::RouteLogits without a layer, for a router with its initial buffers.
absl::StatusOr<OwnedRouting> RouteLogits(Context& context,
                                         const RouterConfig& router,
                                         ConstTensor logits,
                                         const Batch& batch = {});

}  // namespace moe

#endif  // MOE_LAYER_LAYER_H_

// A router decides which (token, expert) pairs exist. The layer does the rest:
// it projects, scores, gathers, normalises and scales, and it differentiates
// those steps. Derive from the first of these classes that will do:
//
//   Router           fills in `gating_`, the description of a top-K rule.
//   SelectingRouter  also chooses the pairs. A choice has no gradient, so it
//                    needs no backward.
//   WeighingRouter   also computes the weights, and their backward.
//
// The constructor takes a Setup. Const methods may run concurrently, so a
// router's only state is its buffers, which are saved with the layer. A router
// never sees padding or an empty batch. docs/plugins.md walks through one.

#ifndef MOE_PLUGIN_ROUTER_H_
#define MOE_PLUGIN_ROUTER_H_

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "moe/base/context.h"
#include "moe/base/tensor.h"
#include "moe/config/options.h"
#include "moe/parameters/parameter_set.h"
#include "moe/plugin/registry.h"
#include "moe/routing/batch.h"
#include "moe/routing/gating.h"
#include "moe/routing/routing.h"
#include "moe/routing/selection.h"

namespace moe {

enum class When : uint8_t { kNever, kInTraining, kAlways };

// What a router tells the layer and its users about itself.
struct RouterTraits {
  bool LooksAtOtherTokens(Mode mode) const {
    return looks_at_other_tokens == When::kAlways ||
           (looks_at_other_tokens == When::kInTraining &&
            mode == Mode::kTraining);
  }

  // A token's experts then depend on its batch, later tokens included.
  When looks_at_other_tokens = When::kNever;
  // The layer then refuses a batch that has none.
  bool needs_token_ids = false;
  // In training, backward is on purpose not the derivative of forward, but an
  // estimate. The layer also sets it for a router that has a loss.
  bool alters_gradient = false;
  // The rows of a second projection of the input, router.extra_weight, which
  // starts at zero.
  int64_t extra_logits = 0;
  // It overrides Router::Loss.
  bool has_loss = false;
};

// What a router's own loss reads of a batch. On ranks, the first two are of
// this rank's tokens, and the others count all ranks'.
struct RouterLossInput {
  ConstTensor logits;             // [T, E], f32.
  Routing chosen;                 // Before any were dropped.
  std::span<const int64_t> load;  // [E]: how often each expert was chosen.
  int64_t tokens;
};

class Router {
 public:
  static constexpr std::string_view kKind = "router";

  struct Setup {
    // Adds "router.<name>": f32, saved, and not trained. It gets its values,
    // all `initial` in a new layer, after the constructor has returned.
    HostParameter* AddBuffer(std::string_view name, std::vector<int64_t> shape,
                             float initial = 0) const;

    int64_t experts;
    int64_t top_k;
    Options& options;
    ParameterSet& parameters;
  };

  virtual ~Router() = default;

  const Gating& gating() const { return gating_; }
  const RouterTraits& traits() const { return traits_; }

  // Once a step, to update buffers: `load` is how many of the step's `tokens`
  // each expert got. The layer updates the selection bias itself.
  virtual void Update(std::span<const int64_t> /*load*/, int64_t /*tokens*/) {}

  // With traits_.has_loss, an auxiliary loss in training: returns the part of
  // it that these tokens add, and adds its gradient to `grad_logits`, if that
  // is present. The layer reports it, and scales it with the user's loss.
  virtual double Loss(Context& /*context*/, const RouterLossInput& /*input*/,
                      Tensor /*grad_logits*/) const {
    return 0;
  }

 protected:
  // Reads the option `score`, by default the sigmoid, into `gating_`.
  void ReadScore(Options& options);
  // Reads the options `selection_bias` and `bias_update_rate` into `gating_`.
  void ReadBiasOptions(Options& options, bool on_by_default);

  Gating gating_;
  RouterTraits traits_;

 private:
  friend class RouterStage;  // Adds the options that every router has.
};

class SelectingRouter : public Router {
 public:
  // Adds each token's experts to `selection`. The layer checks them for range
  // and repeats, and afterwards frees what was taken from context.scratch().
  virtual absl::Status Select(Context& context, const RouterInput& input,
                              Selection& selection) const = 0;
};

// f32, and shaped like the RouterInput's members of the same names.
struct LogitGradients {
  Tensor logits;
  Tensor extra_logits;
};

class WeighingRouter : public SelectingRouter {
 public:
  // Writes a weight for each of the assignments in `chosen`, which may be a
  // replay instead of Select's own. The layer scales them, but does not
  // normalise them.
  virtual void Weigh(Context& context, const RouterInput& input,
                     const Routing& chosen, std::span<float> weights) const = 0;

  // Adds to `grad`. `input` and `chosen` are as they were for Weigh.
  virtual void WeighBackward(Context& context, const RouterInput& input,
                             const Routing& chosen,
                             std::span<const float> grad_weights,
                             const LogitGradients& grad) const = 0;
};

}  // namespace moe

#define MOE_REGISTER_ROUTER(Plugin, name, summary) \
  MOE_REGISTER(::moe::Router, Plugin, name, summary)

#endif  // MOE_PLUGIN_ROUTER_H_

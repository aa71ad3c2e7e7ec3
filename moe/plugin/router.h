// A router decides which (token, expert) pairs exist. The layer does the rest:
// it projects, scores, gathers, normalises and scales, and it differentiates
// those steps. Derive from the first of these classes that will do:
//
//   Router           fills in `gating_`, the description of a top-K rule.
//   SelectingRouter  also chooses the pairs. A choice has no gradient, so it
//                    needs no backward.
//   WeighingRouter   also computes the weights, and their backward.
//
// Any of them may derive from these as well:
//
//   Scorer           computes the logits, and their backward.
//   Observer         gathers statistics in training, and learns from them.
//
// The constructor takes a Setup. Const methods may run concurrently, and must
// change nothing: a router's only state is its buffers, which are saved with
// the layer, and what its caller keeps for each sequence. A router never sees
// padding or an empty batch. docs/plugins.md walks through one.

#ifndef MOE_PLUGIN_ROUTER_H_
#define MOE_PLUGIN_ROUTER_H_

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "moe/base/context.h"
#include "moe/base/tensor.h"
#include "moe/config/options.h"
#include "moe/parameters/parameter_set.h"
#include "moe/plugin/registry.h"
#include "moe/plugin/router_gradients.h"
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
  // estimate. It must still not point the opposite way.
  bool alters_gradient = false;
  // Short for AddProjection("extra_weight", extra_logits, 0).
  int64_t extra_logits = 0;
  // It overrides Router::Loss.
  bool has_loss = false;
  // It reads RouterInput::x, or RouterInput::resident.
  bool reads_input = false;
  bool reads_residency = false;
  // How many values it carries from one pass of a sequence to the next.
  int64_t state_size = 0;
};

// What a router's own loss reads of a batch. On ranks, the first two are of
// this rank's tokens, and the others count all ranks'.
struct RouterLossInput {
  ConstTensor logits;             // [T, E], f32.
  Routing chosen;                 // Before any were dropped.
  std::span<const int64_t> load;  // [E]: how often each expert was chosen.
  int64_t tokens;
  // For a loss on more than the logits. `grad` is null if only the value is
  // wanted.
  const RouterInput* batch = nullptr;
  const RouterGradients* grad = nullptr;
};

class Router {
 public:
  static constexpr std::string_view kKind = "router";

  struct Setup {
    struct Projection {
      std::string name;
      int64_t rows;
      float deviation;
    };

    // Adds "router.<name>": f32, saved, and not trained. It gets its values,
    // all `initial` in a new layer, after the constructor has returned.
    HostParameter* AddBuffer(std::string_view name, std::vector<int64_t> shape,
                             float initial = 0) const;
    // The same, but trained. Its initial values are drawn around `mean`. The
    // router must add its gradient to RouterGradients::Of.
    const HostParameter* AddParameter(std::string_view name,
                                      std::vector<int64_t> shape, float mean,
                                      float deviation = 0) const;
    // Adds the trained matrix "router.<name>", [rows, H]. The layer multiplies
    // the input by it, on the backend, and differentiates that. Initial results
    // have about that `deviation`. Returns its index in `projections`.
    //
    // Unless the router is a Scorer, the layer adds "weight", for the logits.
    // The options linear_bias, logit_cap and input_norm go with that name.
    int AddProjection(std::string_view name, int64_t rows, float deviation = 1);

    int64_t experts;
    int64_t top_k;
    Options& options;
    ParameterSet& parameters;
    int64_t d_model = 1;
    std::vector<Projection> projections = {};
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
  // Reads the option `score` into `gating_`.
  void ReadScore(Options& options, Score fallback = Score::kSigmoid);
  // Reads the options `selection_bias` and `bias_update_rate` into `gating_`.
  void ReadBiasOptions(Options& options, bool on_by_default);
  // Reads all the options of `node_limited` into `gating_`: those above, and
  // the groups.
  void ReadTopKOptions(const Setup& setup, Score fallback = Score::kSoftmax);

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

 protected:
  // Writes what plain top-K would rank a token's experts by, as `gating_` says:
  // the logits or, with a bias or groups, the scores plus the bias, and minus
  // infinity outside the token's groups.
  void Merits(const RouterInput& input, int64_t token,
              std::span<float> merits) const;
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
                             const RouterGradients& grad) const = 0;
};

class Scorer {
 public:
  virtual ~Scorer() = default;

  // Writes `logits`, [T, E], which is the memory of input.logits. There are no
  // scores yet.
  virtual void Logits(Context& context, const RouterInput& input,
                      Tensor logits) const = 0;

  // Carries grad.logits on to the rest of `grad`.
  virtual void LogitsBackward(Context& context, const RouterInput& input,
                              const RouterGradients& grad) const = 0;
};

// Observations are sums, which the layer's caller keeps with the load. So a
// pass counts once even if it is recomputed, and all ranks and replicas learn
// the same. They are added exactly, in units of kObservationUnit.
class Observer {
 public:
  static constexpr double kObservationUnit = 0x1p-24;

  explicit Observer(int64_t sums) : sums_(sums) {}
  virtual ~Observer() = default;

  int64_t sums() const { return sums_; }

  // Adds a training pass to `sums`, which start at zero. The pass is left out
  // if one is not finite, or is 2^38 or more.
  virtual void Observe(Context& context, const RouterInput& input,
                       const Routing& chosen, std::span<double> sums) const = 0;

  // Once a step, before Router::Update, with the sums of all its passes.
  virtual void Learn(std::span<const double> sums) = 0;

 private:
  int64_t sums_;
};

}  // namespace moe

#define MOE_REGISTER_ROUTER(Plugin, name, summary) \
  MOE_REGISTER(::moe::Router, Plugin, name, summary)

#endif  // MOE_PLUGIN_ROUTER_H_

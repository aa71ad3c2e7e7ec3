// A router decides which (token, expert) pairs exist. The layer does the rest:
// it projects, scores, gathers, normalises and scales, and it differentiates
// those steps. Selection has no gradient, so a router needs no backward.
//
// A router fills in `gating_` in its constructor. It never sees padding: the
// layer takes that out first.

#ifndef MOE_PLUGIN_ROUTER_H_
#define MOE_PLUGIN_ROUTER_H_

#include <cstdint>
#include <string_view>

#include "moe/config/options.h"
#include "moe/parameters/parameter_set.h"
#include "moe/plugin/registry.h"
#include "moe/routing/gating.h"

namespace moe {

class Router {
 public:
  static constexpr std::string_view kKind = "router";

  struct Setup {
    int64_t experts;
    int64_t top_k;
    Options& options;
    ParameterSet& parameters;
  };

  virtual ~Router() = default;

  const Gating& gating() const { return gating_; }

 protected:
  // Reads the options `selection_bias` and `bias_update_rate` into `gating_`.
  void ReadBiasOptions(Options& options, bool on_by_default);

  Gating gating_;
};

}  // namespace moe

#define MOE_REGISTER_ROUTER(Plugin, name, summary) \
  MOE_REGISTER(::moe::Router, Plugin, name, summary)

#endif  // MOE_PLUGIN_ROUTER_H_

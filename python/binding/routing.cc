#include "python/binding/routing.h"

#include <algorithm>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "moe/base/status.h"
#include "nanobind/stl/map.h"
#include "nanobind/stl/string.h"
#include "nanobind/stl/vector.h"
#include "python/binding/threads.h"

namespace moe::python {
namespace {

using Floats = nb::ndarray<float, nb::c_contig, nb::device::cpu>;

// Ids and weights by falling weight, and the assignments that were dropped.
auto ToTable(const Routed& routed) {
  const TopKTable table(routed.routing, routed.top_k);
  const int64_t shape[] = {std::ssize(table.ids) / table.width, table.width};
  return std::tuple(NewNumPy(table.ids, shape), NewNumPy(table.weights, shape),
                    routed.dropped);
}

// In the order of the assignments.
auto ToRagged(const Routed& routed) {
  const auto array = [](const auto& values) {
    return NewNumPy(values, {{std::ssize(values)}});
  };
  const OwnedRouting& routing = routed.routing;
  return std::tuple(array(routing.offsets), array(routing.experts),
                    array(routing.weights));
}

// Its experts have no values. Each call brings those of `borrowed`, and the
// router's other parameters get their seeded initial values.
Layer CreateRouter(const std::string& config_text,
                   const std::vector<std::string>& borrowed) {
  const LayerConfig config = Take(LayerConfig::FromText(config_text));
  MoELayer layer = Take(MoELayer::CreateEmpty(config));
  std::vector<Borrower> borrowers;
  borrowers.reserve(borrowed.size());
  for (const std::string& name : borrowed)
    borrowers.push_back({Take(layer.parameters().Find(name)), false});
  for (int64_t i = 0; i < layer.parameters().size(); ++i) {
    const std::string& name = layer.parameters()[i].spec().name;
    if (!name.starts_with("router.") || std::ranges::count(borrowed, name) > 0)
      continue;
    Check(layer.parameters()[i].Initialize(OwnThreads(1),
                                           RandomKey(config.seed)));
  }
  return Layer(std::move(layer), std::move(borrowers));
}

// From `x` or, without that, from `logits`.
Routed Route(Layer& self, const Loan& loan, const Input& x, const Input& logits,
             const Flat<uint8_t>& mask, const Flat<int32_t>& token_ids,
             int64_t top_k, const Extras& extras) {
  const Call call(self, loan);
  const MoELayer& layer = call.layer();
  Batch batch = WithExtras(
      call, call.BatchOf(x.is_valid() ? x : logits, mask, token_ids), extras);
  batch.top_k = top_k;
  Cache cache(Cache::Keep::kRouting);
  if (x.is_valid()) {
    Check(layer.Route(call.context(), batch, cache));
    return Routed(layer, cache);
  }
  Routed routed(layer, cache);
  routed.routing = OwnedRouting(
      Take(layer.RouteLogits(call.context(), batch, batch.x, call.scratch())));
  routed.top_k = top_k > 0 ? top_k : layer.top_k();
  return routed;
}

// A pass of a router alone, in main memory, for automatic differentiation.
struct RouterPass {
  RouterPass(Layer& self, const Loan& loan, const Input& x, const Input& logits,
             const Flat<uint8_t>& mask, const Flat<int32_t>& token_ids,
             int64_t seed, const Extras& extras, bool keep)
      : cache(keep ? Cache::Keep::kActivations : Cache::Keep::kRouting) {
    const Call call(self, loan);
    const MoELayer& layer = call.layer();
    const Batch batch = WithSeed(
        WithExtras(call, call.BatchOf(x, mask, token_ids), extras), seed);
    Check(layer.Route(call.context(), batch, cache,
                      logits.is_valid()
                          ? ReadRows("the logits", logits, call.scratch())
                          : ConstTensor()));
    routed.emplace(layer, cache);
    loss = Take(layer.RouterLoss(call.context(), cache));
    load = Load(layer.routing_choices(), cache).Flat();
  }

  // Of the real tokens.
  auto Logits() const {
    const ConstTensor logits = cache.logits();
    std::vector<float> values;
    for (int64_t t = 0; t < logits.rows; ++t)
      values.insert(values.end(), logits.Row(t), logits.Row(t) + logits.cols);
    return NewNumPy(values, {{logits.rows, logits.cols}});
  }

  // Overwrites `grad_x`, `grad_given` and each of `results`.
  void Backward(Layer& self, const Loan& loan, const Flat<float>& grad_weights,
                const Input& grad_logits, float grad_loss, const Output& grad_x,
                const Output& grad_given,
                const std::map<std::string, Floats>& results) const {
    const Call call(self, loan);
    const MoELayer& layer = call.layer();
    Gradients gradients;
    std::vector<const Parameter*> tracked;
    for (const auto& [name, result] : results) {
      tracked.push_back(Take(layer.parameters().Find(name)));
      CheckShape(name, {result.shape_ptr(), result.ndim()},
                 tracked.back()->spec().shape);
      gradients.Track(*tracked.back(), result.data());
    }
    Check(layer.BackwardRoute(
        call.context(), cache, SpanOf(grad_weights),
        WriteRows("grad_x", grad_x), WriteRows("grad_given", grad_given),
        gradients,
        grad_logits.is_valid()
            ? ReadRows("grad_logits", grad_logits, call.scratch())
            : ConstTensor(),
        grad_loss));
    // Clears those that the pass did not reach.
    for (const Parameter* parameter : tracked) gradients.Of(*parameter);
  }

  Cache cache;
  std::optional<Routed> routed;
  double loss = 0;
  std::vector<int64_t> load;
};

std::map<std::string, int64_t> Traits(const Layer& self) {
  const Router& router = self.layer().router();
  const auto* observer = dynamic_cast<const Observer*>(&router);
  return {{"scores", dynamic_cast<const Scorer*>(&router) != nullptr},
          {"observed", observer == nullptr ? 0 : observer->sums()},
          {"state_size", router.traits().state_size},
          {"needs_token_ids", router.traits().needs_token_ids},
          {"reads_residency", router.traits().reads_residency}};
}

}  // namespace

Batch WithExtras(const Call& call, Batch batch, const Extras& extras) {
  if (!extras) return batch;
  const auto& [replay, offsets, state, next_state, resident] = *extras;
  if (offsets) batch.sequence_offsets = SpanOf(*offsets);
  if (state) batch.router_state = SpanOf(*state);
  if (next_state)
    batch.next_router_state = {next_state->data(), next_state->size()};
  if (resident) batch.resident = SpanOf(*resident);
  if (replay) {
    // An id past the last expert stays in, for the layer to refuse.
    const SlotRouting slots = {replay->shape_ptr()[1], SpanOf(*replay)};
    batch.replay =
        std::construct_at(call.scratch().Allocate<Routing>(1).data(),
                          slots.ToRouting(INT64_MAX, call.scratch()));
  }
  return batch;
}

Routed::Routed(const MoELayer& layer, const Cache& cache)
    : routing(cache.routing()),
      top_k(cache.real_batch().top_k > 0 ? cache.real_batch().top_k
                                         : layer.top_k()),
      dropped(cache.dropped()) {}

void BindRouting(nb::module_& module, nb::class_<Layer>& layer) {
  const auto given = nb::arg().noconvert();
  const auto optional = nb::arg().noconvert().none();
  nb::class_<Routed>(module, "Routed").def("table", ToTable);
  nb::class_<RouterPass>(module, "RouterPass")
      .def(nb::init<Layer&, const Loan&, const Input&, const Input&,
                    const Flat<uint8_t>&, const Flat<int32_t>&, int64_t,
                    const Extras&, bool>(),
           given, given, given, optional, optional, optional, given, optional,
           given)
      .def("ragged",
           [](const RouterPass& pass) { return ToRagged(*pass.routed); })
      .def("logits", &RouterPass::Logits)
      .def("backward", &RouterPass::Backward, given, given, given, optional,
           nb::arg(), optional, optional, given)
      .def_ro("loss", &RouterPass::loss)
      .def_ro("load", &RouterPass::load);
  const auto any = nb::arg().none();
  layer.def_static("create_router", CreateRouter, nb::call_guard<Unlocked>())
      .def("route", Route, nb::arg(), any, any, any, any, nb::arg(), any)
      .def("router_traits", Traits);
}

}  // namespace moe::python

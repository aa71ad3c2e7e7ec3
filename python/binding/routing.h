// What Python tells a router about a batch, and the routings that it gets back.

#ifndef PYTHON_BINDING_ROUTING_H_
#define PYTHON_BINDING_ROUTING_H_

#include <cstdint>
#include <optional>
#include <tuple>

#include "moe/layer/cache.h"
#include "nanobind/stl/optional.h"
#include "nanobind/stl/tuple.h"
#include "python/binding/layer.h"

namespace moe::python {

// The [T, K] ids to replay, the sequence offsets, the router's state, memory
// for its next state, and the residency.
using Extras = std::optional<
    std::tuple<std::optional<Flat<int32_t>>, std::optional<Flat<int64_t>>,
               std::optional<Flat<float>>,
               std::optional<nb::ndarray<float, nb::c_contig, nb::device::cpu>>,
               std::optional<Flat<uint8_t>>>>;

// The result refers to `extras` and to the call's scratch memory.
Batch WithExtras(const Call& call, Batch batch, const Extras& extras);

// A routing, copied out of its cache.
struct Routed {
  Routed(const MoELayer& layer, const Cache& cache);

  OwnedRouting routing;
  int64_t top_k;
  int64_t dropped;
};

// Routing without experts.
void BindRouting(nb::module_& module, nb::class_<Layer>& layer);

}  // namespace moe::python

#endif  // PYTHON_BINDING_ROUTING_H_

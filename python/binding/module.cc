// The extension module moekit._core. python/moekit/_core.pyi declares it.

#include <filesystem>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "moe/plugin/loader.h"
#include "nanobind/stl/filesystem.h"
#include "nanobind/stl/pair.h"
#include "nanobind/stl/string.h"
#include "nanobind/stl/vector.h"
#include "python/binding/layer.h"
#include "tools/cli/cli.h"

namespace moe::python {
namespace {

void BindStatistics(nb::module_& module) {
  using Counts = std::pair<std::vector<int64_t>, int64_t>;
  using State = std::pair<Counts, Counts>;
  nb::class_<Load>(module, "Load", "How many tokens each expert was given.")
      .def_prop_ro(
          "counts",
          [](const Load& load) {
            return NewNumPy(load.counts, {{std::ssize(load.counts)}});
          },
          nb::rv_policy::move)
      .def_ro("tokens", &Load::tokens)
      .def_prop_ro("ratio", &Load::Ratio)
      .def_prop_ro("shares", &Load::Shares);
  nb::class_<LoadStatistics>(module, "Statistics")
      .def(nb::init<int64_t>())
      .def_prop_ro("window", &LoadStatistics::window, nb::rv_policy::copy)
      .def_prop_ro("lifetime", &LoadStatistics::lifetime, nb::rv_policy::copy)
      .def("__getstate__",
           [](const LoadStatistics& self) {
             return State{{self.window().counts, self.window().tokens},
                          {self.lifetime().counts, self.lifetime().tokens}};
           })
      .def("__setstate__",
           [](LoadStatistics* self, const State& state) {
             Load window;
             Load lifetime;
             std::tie(window.counts, window.tokens) = state.first;
             std::tie(lifetime.counts, lifetime.tokens) = state.second;
             new (self) LoadStatistics(window, lifetime);
           })
      .def("add",
           [](LoadStatistics& self, std::vector<int64_t> counts,
              int64_t tokens) {
             CheckShape("the load", {{std::ssize(counts)}},
                        {{std::ssize(self.window().counts)}});
             Load load;
             load.counts = std::move(counts);
             load.tokens = tokens;
             self.Add(load);
           })
      .def("reset_lifetime", &LoadStatistics::ResetLifetime);
}

}  // namespace

void BindPretrained(nb::module_& module);

NB_MODULE(_core, module) {
  // A daemon thread or a reference cycle may well hold a layer at exit.
  nb::set_leak_warnings(false);
  BindStatistics(module);
  nb::class_<Layer> layer(module, "Layer");
  BindRanks(module, layer);
  BindStorage(layer);
  BindPretrained(module);
  BindTrainer(layer);
  BindAutograd(module, layer);
  BindGpu(module, layer);
  module.def(
      "load_plugin",
      [](const std::filesystem::path& path) { Check(LoadPlugin(path)); },
      "Registers the routers, experts and backends of a shared library.");
  module.def(
      "routers", [] { return Registry<Router>::Global().Names(); },
      "The names of the registered routers.");
  module.def("main", [](const std::vector<nb::bytes>& words) {
    std::vector<std::string> arguments;
    for (const nb::bytes& word : words)
      arguments.emplace_back(word.c_str(), word.size());
    return cli::Main(arguments);
  });
}

}  // namespace moe::python

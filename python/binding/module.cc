// The extension module moekit._core. python/moekit/_core.pyi declares it.

#include <filesystem>
#include <string>
#include <vector>

#include "moe/plugin/loader.h"
#include "nanobind/stl/filesystem.h"
#include "nanobind/stl/string.h"
#include "nanobind/stl/vector.h"
#include "python/binding/dense.h"
#include "python/binding/layer.h"
#include "python/binding/routing.h"
#include "tools/cli/cli.h"

namespace moe::python {
namespace {

void BindLoad(nb::module_& module) {
  nb::class_<Load>(module, "Load", "How many tokens each expert was given.")
      .def(
          "__init__",
          [](Load* self, const std::vector<int64_t>& counts,
             const std::vector<int64_t>& observed) {
            // The last is that of the tokens.
            new (self) Load;
            self->tokens = counts.at(counts.size() - 1);
            self->counts.assign(counts.begin(), counts.end() - 1);
            self->observed = observed;
          },
          nb::arg(), nb::arg("observed") = std::vector<int64_t>())
      .def_prop_ro(
          "counts",
          [](const Load& load) {
            return NewNumPy(load.counts, {{std::ssize(load.counts)}});
          },
          nb::rv_policy::move)
      .def_ro("tokens", &Load::tokens)
      .def_prop_ro("ratio", &Load::Ratio)
      .def_prop_ro("shares", &Load::Shares);
}

}  // namespace

void BindFolders(nb::module_& module);
void BindPretrained(nb::module_& module);
void BindReport(nb::module_& module);

NB_MODULE(_core, module) {
  // A daemon thread or a reference cycle may well hold a layer at exit.
  nb::set_leak_warnings(false);
  RegisterFailures();
  BindLoad(module);
  nb::class_<Layer> layer(module, "Layer");
  BindRanks(module, layer);
  BindStorage(layer);
  BindPretrained(module);
  BindReport(module);
  BindRouting(module, layer);
  BindDense(module);
  BindFolders(module);
  BindTrainer(layer);
  BindPasses(module, layer);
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

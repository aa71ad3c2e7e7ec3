// Creating and saving layers.

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "moe/base/status.h"
#include "moe/config/json.h"
#include "moe/io/layer_file.h"
#include "moe/pretrained/open_model.h"
#include "moe/training/checkpoint.h"
#include "nanobind/stl/filesystem.h"
#include "nanobind/stl/map.h"
#include "nanobind/stl/optional.h"
#include "nanobind/stl/string.h"
#include "nanobind/stl/tuple.h"
#include "nanobind/stl/vector.h"
#include "python/binding/layer.h"
#include "python/binding/parameters.h"
#include "python/binding/threads.h"

namespace moe::python {
namespace {

using Path = std::filesystem::path;
using WithoutLock = nb::call_guard<Unlocked>;
using Borrowed = std::vector<std::tuple<std::string, bool>>;

// Parameters that `values` lacks get their seeded initial values.
Layer Create(const std::string& config_text,
             const std::map<std::string, Values>& values,
             const std::optional<Parallelism>& parallelism) {
  const LayerConfig config = Take(LayerConfig::FromText(config_text));
  return Layer(Take(MoELayer::Create(
      config,
      [&](Context& context, Parameter& parameter) {
        const auto given = values.find(parameter.spec().name);
        if (given == values.end())
          return parameter.Initialize(context, RandomKey(config.seed));
        return Store(context, parameter, given->second);
      },
      parallelism.value_or(Parallelism()))));
}

// `borrowed` has names, and whether gates and ups alternate.
std::vector<Borrower> FindBorrowers(MoELayer& layer, const Borrowed& borrowed) {
  std::vector<Borrower> borrowers;
  borrowers.reserve(borrowed.size());
  for (const auto& [name, interleaved] : borrowed)
    borrowers.push_back({Take(layer.parameters().Find(name)), interleaved});
  return borrowers;
}

// Each call brings the values of `borrowed`. The other parameters get their
// seeded initial values.
Layer CreateBorrowing(const std::string& config_text, const Borrowed& borrowed,
                      const std::optional<Parallelism>& parallelism) {
  const LayerConfig config = Take(LayerConfig::FromText(config_text));
  MoELayer layer =
      Take(MoELayer::CreateEmpty(config, parallelism.value_or(Parallelism())));
  std::vector<Borrower> borrowers = FindBorrowers(layer, borrowed);
  for (int64_t i = 0; i < layer.parameters().size(); ++i) {
    Parameter& parameter = layer.parameters()[i];
    if (std::ranges::count(borrowers, &parameter, &Borrower::parameter) == 0)
      Check(parameter.Initialize(OwnThreads(1), RandomKey(config.seed)));
  }
  return Layer(std::move(layer), std::move(borrowers));
}

// A layer over the same weights, whose calls bring its adapters.
Layer WithAdapters(Layer& self, const std::string& options,
                   const Borrowed& borrowed) {
  MoELayer layer = Take(Call(self, Call::kWrite)
                            .layer()
                            .WithOptions(Take(ParseJson(options, 1 << 20))));
  std::vector<Borrower> borrowers = FindBorrowers(layer, borrowed);
  return Layer(std::move(layer), std::move(borrowers), self.lock());
}

// Whether each expert has all its matrices in memory.
auto Resident(Layer& self) {
  std::vector<bool> resident(self.layer().routed_experts(), true);
  const Call call(self, Call::kRead);
  for (int64_t i = 0; i < self.parameters().size(); ++i) {
    const Parameter& parameter = self.parameters()[i];
    for (int64_t group = 0; group < parameter.spec().groups(); ++group) {
      if (!parameter.Resident(group)) resident[group] = false;
    }
  }
  return resident;
}

StoredLayer OpenLayer(const Path& path, std::optional<int64_t> index) {
  const auto model = Take(OpenModel(path));
  return Take(model->Layer(index.value_or(model->Layers().front())));
}

void BindFiles(nb::class_<Layer>& layer) {
  layer
      .def_static(
          "read_config",
          [](const Path& path) {
            return ToJsonText(Take(LayerConfig::FromFile(path)).ToJson());
          })
      .def_static(
          "stored_config",
          [](const Path& path, std::optional<int64_t> index,
             const std::optional<std::string>& weights) {
            LayerConfig config = OpenLayer(path, index).config;
            if (weights) Check(Within("weights", config.SetWeights(*weights)));
            return ToJsonText(config.ToJson());
          },
          nb::arg(), nb::arg().none(), nb::arg().none())
      .def_static(
          "load",
          [](const Path& path, std::optional<int64_t> index,
             const std::string& config,
             const std::optional<Parallelism>& parallelism) {
            return Layer(Take(OpenLayer(path, index)
                                  .Load(Take(LayerConfig::FromText(config)),
                                        parallelism.value_or(Parallelism()))));
          },
          nb::arg(), nb::arg().none(), nb::arg(),
          nb::arg("parallelism") = nb::none(), WithoutLock())
      .def_static(
          "load_checkpoint",
          [](const Path& path, const std::string& config) {
            const BackendConfig backend =
                Take(LayerConfig::FromText(config)).backend;
            Context context(backend.threads);
            return Layer(Take(LoadCheckpoint(context, path, backend)));
          },
          WithoutLock())
      .def("save",
           [](Layer& self, const Path& path) {
             const Call call(self, Call::kRead);
             CheckWritten(SaveLayer(call.context(), call.layer(), path));
           })
      .def("save_checkpoint", [](Layer& self, const Path& path) {
        const Call call(self, Call::kRead);
        CheckWritten(SaveCheckpoint(call.context(), call.trainer(), path));
      });
}

}  // namespace

void BindStorage(nb::class_<Layer>& layer) {
  BindFiles(layer);
  BindParameters(layer);
  layer
      .def_static("create", Create, nb::arg(), nb::arg(),
                  nb::arg("parallelism") = nb::none(), WithoutLock())
      .def_static("create_borrowing", CreateBorrowing, nb::arg(), nb::arg(),
                  nb::arg().none(), WithoutLock())
      .def("config",
           [](const Layer& self) {
             return ToJsonText(self.layer().config().ToJson());
           })
      .def("with_adapters", WithAdapters)
      .def("resident", Resident)
      .def("choices",
           [](const Layer& self) { return self.layer().routing_choices(); })
      .def("has_router_loss",
           [](const Layer& self) {
             return self.layer().router().traits().has_loss;
           })
      .def("summary", [](const Layer& self) {
        const LayerSummary summary = self.layer().Summary();
        return std::tuple(summary.total_parameters, summary.active_parameters,
                          summary.bytes);
      });
}

}  // namespace moe::python

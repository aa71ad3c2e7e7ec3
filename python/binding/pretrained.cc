// What a downloader and a model's loader ask about a published model.

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "moe/base/memory.h"
#include "moe/base/status.h"
#include "moe/io/convert.h"
#include "moe/io/gguf_reader.h"
#include "moe/pretrained/model_weights.h"
#include "moe/pretrained/open_model.h"
#include "moe/pretrained/packed_file.h"
#include "nanobind/stl/filesystem.h"
#include "nanobind/stl/map.h"
#include "nanobind/stl/optional.h"
#include "nanobind/stl/pair.h"
#include "nanobind/stl/set.h"
#include "nanobind/stl/string.h"
#include "nanobind/stl/vector.h"
#include "python/binding/dense.h"
#include "python/binding/layer.h"
#include "python/binding/threads.h"

namespace moe::python {
namespace {

using Path = std::filesystem::path;
using WithoutLock = nb::call_guard<Unlocked>;

struct SharedCache {
  std::shared_ptr<ExpertCache> cache;
};

// The experts under the config that their host has for them.
StoredLayer Under(const RoutedExperts& experts, const std::string& config) {
  StoredLayer layer = {Take(LayerConfig::FromText(config)), experts.parameters};
  Check(Within(experts.tensors.front(), layer.CheckFits(layer.config)));
  return layer;
}

// In the formats of that config.
RoutedExperts Converted(RoutedExperts experts, const std::string& config) {
  const auto specs =
      Take(MoELayer::Describe(Under(experts, config).config)).parameters;
  for (StoredParameter& parameter : experts.parameters) {
    const auto spec =
        std::ranges::find(specs, parameter.spec.name, &ParameterSpec::name);
    parameter = Take(Convert(parameter, spec->format, [](const Rounding&) {}));
  }
  return experts;
}

// Each matrix's format, and their scale group.
auto FormatsOf(const RoutedExperts& experts) {
  std::pair<std::map<std::string, std::string>, int> formats = {
      {}, Format::kLargestScaleGroup};
  for (const StoredParameter& parameter : experts.parameters) {
    const ParameterSpec& spec = parameter.spec;
    formats.first[spec.name.substr(spec.name.find('.') + 1)] =
        spec.format.name();
    formats.second = std::min(formats.second, spec.format.scale_group);
  }
  return formats;
}

int64_t BytesUnder(const RoutedExperts& experts, const std::string& config) {
  return Take(MoELayer::Describe(Under(experts, config).config)).bytes;
}

bool Rounds(const RoutedExperts& experts, const std::string& config) {
  const auto format = [](const StoredParameter& parameter) {
    return parameter.spec.format;
  };
  return !std::ranges::equal(experts.parameters,
                             Converted(experts, config).parameters, {}, format,
                             format);
}

RoutedExperts RoundInto(const RoutedExperts& experts, const Path& path,
                        const std::string& config, int threads) {
  SafetensorsWriter writer;
  for (const StoredParameter& parameter : Converted(experts, config).parameters)
    AddPacked(writer, HostThreads(threads), parameter.spec.name, parameter);
  CheckWritten(writer.Write(path));
  return Take(Take(OpenPackedFile(path))->Experts()).front();
}

Layer LoadExperts(const RoutedExperts& experts, const std::string& config,
                  const SharedCache* cache, int threads) {
  const StoredLayer layer = Under(experts, config);
  Context& context = HostThreads(threads);
  return Layer(Take(cache == nullptr
                        ? layer.Load(context, layer.config)
                        : layer.Page(context, layer.config, cache->cache)));
}

Dense LoadDense(const StoredDense& stored, const std::string& weights,
                bool on_gpu, int threads) {
  Dense dense = Dense::Create(stored.inputs(), stored.outputs(), weights,
                              stored.format().scale_group, on_gpu);
  Check(stored.weight.CopyTo(HostThreads(threads), dense.parameters()[0]));
  return dense;
}

auto FloatsOf(const StoredDense& stored, int threads) {
  const ParameterSpec& spec = stored.weight.spec;
  Buffer values(spec.size() * sizeof(float));
  Check(stored.ReadFloats(
      HostThreads(threads),
      {values.As<float>(), static_cast<size_t>(spec.size())}));
  return NewNumPy<float>(std::move(values), spec.shape);
}

void BindPaging(nb::module_& module) {
  nb::class_<PagingCounts>(module, "PagingStats")
      .def_ro("hits", &PagingCounts::hits)
      .def_ro("misses", &PagingCounts::misses)
      .def_ro("bytes_read", &PagingCounts::bytes_read)
      .def_ro("bytes_resident", &PagingCounts::bytes_resident)
      .def("__repr__", [](const PagingCounts& self) {
        return absl::StrCat("PagingStats(hits=", self.hits,
                            ", misses=", self.misses,
                            ", bytes_read=", self.bytes_read,
                            ", bytes_resident=", self.bytes_resident, ")");
      });
  nb::class_<SharedCache>(module, "ExpertCache")
      .def(
          "__init__",
          [](SharedCache* self, std::optional<int64_t> limit) {
            new (self) SharedCache{std::make_shared<ExpertCache>(
                limit.value_or(ExpertCache::kUnlimited))};
          },
          nb::arg().none())
      .def("counts",
           [](const SharedCache& self) { return self.cache->counts(); });
  module.def("parse_bytes", [](const std::string& text) {
    const absl::StatusOr<int64_t> bytes = ParseBytes(text);
    Check(Within("memory", bytes.status()));
    return *bytes;
  });
  module.def("free_memory", [] { return FreeMemory::Now().bytes; });
}

void BindWeights(nb::module_& module) {
  nb::class_<RoutedExperts>(module, "StoredExperts")
      .def_ro("tensors", &RoutedExperts::tensors)
      .def("formats", FormatsOf)
      .def("check", BytesUnder)
      .def("rounds", Rounds)
      .def("rounded_into", RoundInto, WithoutLock())
      .def("load", LoadExperts, nb::arg(), nb::arg().none(), nb::arg(),
           WithoutLock());
  using Stored = const StoredDense&;
  nb::class_<StoredDense>(module, "StoredDense")
      .def_ro("quantized", &StoredDense::quantized)
      .def_prop_ro("coded",
                   [](Stored self) { return self.format().quantized(); })
      .def_prop_ro("bytes",
                   [](Stored self) { return self.weight.spec.bytes(); })
      .def_prop_ro(
          "shape",
          [](Stored self) { return std::pair(self.outputs(), self.inputs()); })
      .def_prop_ro(
          "format",
          [](Stored self) { return std::string(self.format().name()); })
      .def("floats", FloatsOf)
      .def("load", LoadDense, WithoutLock());
  // nanobind cannot delete an object through the second of its bases.
  struct Model {
    std::shared_ptr<const ModelWeights> weights;
  };
  nb::class_<Model>(module, "Model")
      .def_static("open",
                  [](const Path& path) {
                    return Model{Take(ModelWeights::Open(path))};
                  })
      .def("experts",
           [](const Model& self) { return Take(self.weights->Experts()); })
      .def("dense_names",
           [](const Model& self) { return self.weights->DenseNames(); })
      .def("dense", [](const Model& self, const std::string& name) {
        return Take(self.weights->Dense(name));
      });
  module.def("packed_file_of",
             [](const Path& path) { return Take(PackedFileOf(path)); });
}

void BindGguf(nb::module_& module) {
  nb::class_<GgufReader>(module, "Gguf")
      .def_static("open",
                  [](const Path& path) { return Take(GgufReader::Open(path)); })
      .def(
          "number",
          [](const GgufReader& self, const std::string& key,
             std::optional<double> fallback) {
            return Take(self.Number(key, fallback));
          },
          nb::arg(), nb::arg().none())
      .def("text",
           [](const GgufReader& self, const std::string& key) {
             const absl::StatusOr<std::string> text = self.Text(key);
             return text.ok() ? std::optional(*text) : std::nullopt;
           })
      .def("shapes", [](const GgufReader& self) {
        std::map<std::string, std::vector<int64_t>> shapes;
        for (const auto& [name, tensor] : self.tensors())
          shapes[name] = tensor.shape;
        return shapes;
      });
}

}  // namespace

void BindPretrained(nb::module_& module) {
  BindPaging(module);
  BindWeights(module);
  BindGguf(module);
  module.def("check_model_config",
             [](const Path& folder) { Check(CheckModelConfig(folder)); });
  module.def(
      "shards_of_layer",
      [](const Path& folder, std::optional<int64_t> index) {
        return Take(ShardsOfLayer(folder, index));
      },
      nb::arg(), nb::arg().none());
}

}  // namespace moe::python

// Creating and saving layers, and reading and writing their parameters.

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "moe/base/status.h"
#include "moe/config/json.h"
#include "moe/io/layer_file.h"
#include "moe/parameters/row_ranges.h"
#include "moe/pretrained/open_model.h"
#include "moe/simd/rows.h"
#include "moe/training/checkpoint.h"
#include "nanobind/stl/filesystem.h"
#include "nanobind/stl/map.h"
#include "nanobind/stl/optional.h"
#include "nanobind/stl/string.h"
#include "nanobind/stl/tuple.h"
#include "nanobind/stl/vector.h"
#include "python/binding/layer.h"
#include "python/binding/threads.h"

namespace moe::python {
namespace {

using Path = std::filesystem::path;
using WithoutLock = nb::call_guard<Unlocked>;
using Values = nb::ndarray<nb::ro, nb::c_contig, nb::device::cpu>;

std::vector<int64_t> EncodedShape(const ParameterSpec& spec) {
  return {spec.groups(), spec.rows(), spec.row_words()};
}

// From f32 or bf16 values, or from the uint32 words of the parameter's format.
absl::Status Store(Context& context, Parameter& parameter,
                   const Values& values) {
  const ParameterSpec& spec = parameter.spec();
  const bool encoded = values.dtype() == nb::dtype<uint32_t>();
  const std::span<const int64_t> shape(values.shape_ptr(), values.ndim());
  CheckShape(spec.name, shape, encoded ? EncodedShape(spec) : spec.shape);
  const DType type = encoded ? DType::kF32 : TypeOf(spec.name, values.dtype());
  const ConstTensor rows(values.data(), type, spec.groups() * spec.rows(),
                         shape.back(), shape.back());
  const auto row = [&](RowRange range, int64_t i) {
    return rows.At(range.group * spec.rows() + range.first + i);
  };
  if (!encoded &&
      (type == DType::kF32 || spec.format.scalar() != Scalar::kBF16)) {
    return parameter.WriteFloats(context, [&](RowRange range, float* to, int) {
      ConvertRow(type, row(range, 0), DType::kF32, to, range.count * rows.cols);
      return absl::OkStatus();
    });
  }
  return parameter.WriteEncoded(
      context, [&](RowRange range, uint32_t* to, int) {
        for (int64_t i = 0; i < range.count; ++i, to += spec.row_words()) {
          to[spec.row_words() - 1] = 0;  // An odd row of bf16 is padded.
          std::memcpy(to, row(range, i), rows.cols * SizeOf(type));
        }
        return absl::OkStatus();
      });
}

void Write(Layer& self, const std::string& name, const Values& values,
           int threads) {
  const Call call(self, Call::kWrite, threads);
  Check(Store(call.context(), *Take(call.layer().parameters().Find(name)),
              values));
}

// All of a parameter: its format's words, floats, or the bits of bf16 values,
// of which subnormal ones may become 0.
template <typename T>
auto ReadAs(Layer& self, const std::string& name) {
  constexpr bool kEncoded = std::is_same_v<T, uint32_t>;
  const Parameter& parameter = *Take(self.layer().parameters().Find(name));
  const ParameterSpec& spec = parameter.spec();
  const std::vector<int64_t> shape = kEncoded ? EncodedShape(spec) : spec.shape;
  Buffer values(spec.groups() * spec.rows() * shape.back() * sizeof(T));
  {
    const Call call(self, Call::kRead);
    const PerWorker<float> floats(call.context(),
                                  Parameter::kMostRowsAtOnce * spec.cols());
    Check(ForEachRange(call.context(), spec, [&](RowRange range, int worker) {
      T* to = values.As<T>() +
              (range.group * spec.rows() + range.first) * shape.back();
      if constexpr (kEncoded) {
        parameter.ReadEncoded(range, to);
      } else {
        parameter.ReadFloats(range, floats[worker].data());
        ConvertRow(DType::kF32, floats[worker].data(),
                   sizeof(T) == 2 ? DType::kBF16 : DType::kF32, to,
                   range.count * spec.cols());
      }
      return absl::OkStatus();
    }));
  }
  return NewNumPy<T>(std::move(values), shape);
}

auto Read(Layer& self, const std::string& name, bool encoded) {
  return encoded ? ReadAs<uint32_t>(self, name) : ReadAs<float>(self, name);
}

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

// Each call brings the values of `borrowed`: names, and whether gates and ups
// alternate. The other parameters get their seeded initial values.
Layer CreateBorrowing(
    const std::string& config_text,
    const std::vector<std::tuple<std::string, bool>>& borrowed,
    const std::optional<Parallelism>& parallelism) {
  const LayerConfig config = Take(LayerConfig::FromText(config_text));
  MoELayer layer =
      Take(MoELayer::CreateEmpty(config, parallelism.value_or(Parallelism())));
  std::vector<Borrower> borrowers;
  borrowers.reserve(borrowed.size());
  for (const auto& [name, interleaved] : borrowed)
    borrowers.push_back({Take(layer.parameters().Find(name)), interleaved});
  for (int64_t i = 0; i < layer.parameters().size(); ++i) {
    Parameter& parameter = layer.parameters()[i];
    if (std::ranges::count(borrowers, &parameter, &Borrower::parameter) == 0)
      Check(parameter.Initialize(OwnThreads(1), RandomKey(config.seed)));
  }
  return Layer(std::move(layer), std::move(borrowers));
}

StoredLayer OpenLayer(const Path& path, std::optional<int64_t> index) {
  const auto model = Take(OpenModel(path));
  return Take(model->Layer(index.value_or(model->Layers().front())));
}

// Each parameter's shape, whether it is trainable, its words' shape and format.
auto Specs(const Layer& self) {
  using Shape = std::vector<int64_t>;
  std::map<std::string, std::tuple<Shape, bool, Shape, std::string>> specs;
  for (const ParameterSpec& spec : self.layer().parameters().Specs()) {
    specs[spec.name] = {spec.shape, spec.trainable, EncodedShape(spec),
                        std::string(spec.format.name())};
  }
  return specs;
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
  layer
      .def_static("create", Create, nb::arg(), nb::arg(),
                  nb::arg("parallelism") = nb::none(), WithoutLock())
      .def_static("create_borrowing", CreateBorrowing, nb::arg(), nb::arg(),
                  nb::arg().none(), WithoutLock())
      .def("config",
           [](const Layer& self) {
             return ToJsonText(self.layer().config().ToJson());
           })
      .def("specs", Specs)
      .def("choices",
           [](const Layer& self) { return self.layer().routing_choices(); })
      .def("has_router_loss",
           [](const Layer& self) {
             return self.layer().router().traits().has_loss;
           })
      .def("summary",
           [](const Layer& self) {
             const LayerSummary summary = self.layer().Summary();
             return std::tuple(summary.total_parameters,
                               summary.active_parameters, summary.bytes);
           })
      .def("read", Read)
      .def("read_bfloat16", ReadAs<uint16_t>)
      .def("write", Write);
}

}  // namespace moe::python

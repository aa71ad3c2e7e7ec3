// Creating and saving layers, and reading and writing their parameters.

#include <cstdint>
#include <cstring>
#include <filesystem>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <tuple>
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

namespace moe::python {
namespace {

using Path = std::filesystem::path;
using Unlocked = nb::call_guard<nb::gil_scoped_release>;
using Values = nb::ndarray<nb::ro, nb::c_contig, nb::device::cpu>;

std::vector<int64_t> EncodedShape(const ParameterSpec& spec) {
  return {spec.groups(), spec.rows(), spec.row_words()};
}

// An array as the encoded rows of a parameter. It holds f32 or bf16 values, or
// the uint32 words themselves.
class RowSource {
 public:
  RowSource(Context& context, const ParameterSpec& spec, const Values& values)
      : spec_(spec), floats_(context, spec.cols()) {
    const bool encoded = values.dtype() == nb::dtype<uint32_t>();
    const std::vector<int64_t> wanted =
        encoded ? EncodedShape(spec) : spec.shape;
    const std::span<const int64_t> shape(values.shape_ptr(), values.ndim());
    CheckShape(spec.name, shape, wanted);
    const DType type =
        encoded ? DType::kF32 : TypeOf(spec.name, values.dtype());
    rows_ = {values.data(), type, spec.groups() * spec.rows(), shape.back(),
             shape.back()};
    verbatim_ = encoded ||
                spec.format.type == (type == DType::kF32 ? Format::Type::kF32
                                                         : Format::Type::kBF16);
  }

  absl::Status operator()(RowRange range, uint32_t* words, int worker) const {
    const int64_t row_words = spec_.row_words();
    for (int64_t i = 0; i < range.count; ++i, words += row_words) {
      const void* row = rows_.At(range.group * spec_.rows() + range.first + i);
      if (verbatim_) {
        words[row_words - 1] = 0;  // An odd row of bf16 is padded.
        std::memcpy(words, row, rows_.cols * SizeOf(rows_.type));
      } else {
        ConvertRow(rows_.type, row, DType::kF32, floats_[worker].data(),
                   rows_.cols);
        spec_.format.Encode(floats_[worker], words);
      }
    }
    return absl::OkStatus();
  }

 private:
  const ParameterSpec& spec_;
  PerWorker<float> floats_;
  ConstTensor rows_;
  bool verbatim_;
};

// Stops at the first difference.
bool Holds(Context& context, const Parameter& parameter,
           const RowSource& source) {
  constexpr int64_t kRows = Parameter::kMostRowsAtOnce;
  const ParameterSpec& spec = parameter.spec();
  const PerWorker<uint32_t> held(context, kRows * spec.row_words());
  const PerWorker<uint32_t> given(context, kRows * spec.row_words());
  const auto compare = [&](RowRange range, int worker) {
    parameter.ReadEncoded(range, held[worker].data());
    MOE_RETURN_IF_ERROR(source(range, given[worker].data(), worker));
    return std::memcmp(held[worker].data(), given[worker].data(),
                       range.count * spec.row_words() * sizeof(uint32_t)) == 0
               ? absl::OkStatus()
               : absl::CancelledError();
  };
  return ForEachRange(context, spec, compare).ok();
}

// Equal values are not written, so that earlier passes can still go backward.
void Write(Layer& self, const std::string& name, const Values& values,
           int threads) {
  const Call call(self, Call::kWrite, threads);
  Parameter& parameter = *Take(call.layer().parameters().Find(name));
  const RowSource source(call.context(), parameter.spec(), values);
  if (!Holds(call.context(), parameter, source))
    Check(parameter.WriteEncoded(call.context(), source));
}

// Reads all of a parameter, in rows of `shape.back()` elements.
template <typename T>
auto ReadAll(Layer& self, const Parameter& parameter,
             void (Parameter::*read)(RowRange, T*) const,
             const std::vector<int64_t>& shape) {
  const ParameterSpec& spec = parameter.spec();
  const int64_t group_size = spec.rows() * shape.back();
  Buffer values(spec.groups() * group_size * sizeof(T));
  {
    const Call call(self, Call::kRead);
    Check(call.context().TryTasks(spec.groups(), [&](int64_t group, int) {
      (parameter.*read)({group, 0, spec.rows()},
                        values.As<T>() + group * group_size);
      return absl::OkStatus();
    }));
  }
  return NewNumPy<T>(std::move(values), shape);
}

auto Read(Layer& self, const std::string& name, bool encoded) {
  const Parameter& parameter = *Take(self.layer().parameters().Find(name));
  const ParameterSpec& spec = parameter.spec();
  return encoded ? ReadAll(self, parameter, &Parameter::ReadEncoded,
                           EncodedShape(spec))
                 : ReadAll(self, parameter, &Parameter::ReadFloats, spec.shape);
}

// The bits of the values in bf16, with no f32 copy of the whole on the way.
// Subnormal ones may become 0.
auto ReadBFloat16(Layer& self, const std::string& name) {
  const Parameter& parameter = *Take(self.layer().parameters().Find(name));
  const ParameterSpec& spec = parameter.spec();
  Buffer values(spec.size() * SizeOf(DType::kBF16));
  {
    const Call call(self, Call::kRead);
    const PerWorker<float> floats(call.context(),
                                  Parameter::kMostRowsAtOnce * spec.cols());
    Check(ForEachRange(call.context(), spec, [&](RowRange range, int worker) {
      const int64_t first = range.group * spec.rows() + range.first;
      parameter.ReadFloats(range, floats[worker].data());
      ConvertRow(DType::kF32, floats[worker].data(), DType::kBF16,
                 values.As<uint16_t>() + first * spec.cols(),
                 range.count * spec.cols());
      return absl::OkStatus();
    }));
  }
  return NewNumPy<uint16_t>(std::move(values), spec.shape);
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
        const Arena::Scope scope(context.scratch());
        return parameter.WriteEncoded(
            context, RowSource(context, parameter.spec(), given->second));
      },
      parallelism.value_or(Parallelism()))));
}

StoredLayer OpenLayer(const Path& path, std::optional<int64_t> index) {
  const auto model = Take(OpenModel(path));
  return Take(model->Layer(index.value_or(model->Layers().front())));
}

auto Specs(const Layer& self) {
  std::map<std::string, std::tuple<std::vector<int64_t>, bool>> specs;
  for (const ParameterSpec& spec : self.layer().parameters().Specs())
    specs[spec.name] = {spec.shape, spec.trainable};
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
          nb::arg("parallelism") = nb::none(), Unlocked())
      .def_static(
          "load_checkpoint",
          [](const Path& path, int threads) {
            if (threads < 0 || threads > kMostThreads)
              Check(Invalid("threads is ", threads, ", but must be from 0 to ",
                            kMostThreads));
            Context context(threads);
            return Layer(
                Take(LoadCheckpoint(context, path, {.threads = threads})));
          },
          Unlocked())
      .def_static("load_checkpoint_on",
                  [](const Path& path, const std::string& config) {
                    const BackendConfig backend =
                        Take(LayerConfig::FromText(config)).backend;
                    Context context(backend.threads);
                    return Layer(Take(LoadCheckpoint(context, path, backend)));
                  })
      .def("save",
           [](Layer& self, const Path& path) {
             const Call call(self, Call::kRead);
             Check(SaveLayer(call.context(), call.layer(), path));
           })
      .def("save_checkpoint", [](Layer& self, const Path& path) {
        const Call call(self, Call::kRead);
        Check(SaveCheckpoint(call.context(), call.trainer(), path));
      });
}

}  // namespace

void BindStorage(nb::class_<Layer>& layer) {
  BindFiles(layer);
  layer
      .def_static("create", Create, nb::arg(), nb::arg(),
                  nb::arg("parallelism") = nb::none(), Unlocked())
      .def("config",
           [](const Layer& self) {
             return ToJsonText(self.layer().config().ToJson());
           })
      .def("specs", Specs)
      .def("choices",
           [](const Layer& self) { return self.layer().routed_experts(); })
      .def("summary",
           [](const Layer& self) {
             const LayerSummary summary = self.layer().Summary();
             return std::tuple(summary.total_parameters,
                               summary.active_parameters, summary.bytes);
           })
      .def("read", Read)
      .def("read_bfloat16", ReadBFloat16)
      .def("write", Write);
}

}  // namespace moe::python

// Inference, and training with the layer's own Trainer.

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "moe/base/names.h"
#include "moe/base/status.h"
#include "nanobind/stl/map.h"
#include "nanobind/stl/optional.h"
#include "nanobind/stl/string.h"
#include "nanobind/stl/tuple.h"
#include "nanobind/stl/vector.h"
#include "python/binding/layer.h"
#include "python/binding/routing.h"

namespace moe::python {
namespace {

void CheckApartOrSame(ConstTensor x, ConstTensor y) {
  if (x.rows == 0 || y.rows == 0) return;
  if (x.data == y.data && x.type == y.type && x.stride == y.stride) return;
  if (x.data < y.At(y.rows - 1, y.cols) && y.data < x.At(x.rows - 1, x.cols))
    Check(Invalid("out overlaps the input without being the same array"));
}

Routed Forward(Layer& self, const Input& x, const Output& out,
               const Flat<uint8_t>& mask, const Flat<int32_t>& token_ids,
               int64_t top_k, bool training, const Extras& extras) {
  const Call call(self, training ? Call::kWrite : Call::kRead);
  Batch batch = WithExtras(call, call.BatchOf(x, mask, token_ids), extras);
  batch.top_k = top_k;
  const Tensor y = WriteRows("out", out);
  CheckApartOrSame(batch.x, y);
  if (training) {
    Check(call.trainer().Forward(call.context(), batch, y));
    return Routed(call.layer(), call.trainer().last_cache());
  }
  Cache cache(Cache::Keep::kRouting);
  Check(call.layer().Forward(call.context(), batch, y, &cache));
  return Routed(call.layer(), cache);
}

// Returns the auxiliary loss.
double Backward(Layer& self, const Input& grad_y, const Output& grad_x) {
  const Call call(self, Call::kWrite);
  Check(call.trainer().Backward(
      call.context(), ReadRows("the output's gradient", grad_y, call.scratch()),
      WriteRows("the input's gradient", grad_x)));
  return call.trainer().last_losses().total();
}

TrainerOptions Changed(TrainerOptions options,
                       const std::map<std::string, double>& changes) {
  const std::map<std::string, double*> fields = {
      {"learning_rate", &options.adamw.learning_rate},
      {"beta1", &options.adamw.beta1},
      {"beta2", &options.adamw.beta2},
      {"epsilon", &options.adamw.epsilon},
      {"weight_decay", &options.adamw.weight_decay},
      {"max_gradient_norm", &options.max_gradient_norm},
      {"balance_loss", &options.auxiliary.batch_balance},
      {"sequence_balance_loss", &options.auxiliary.sequence_balance},
      {"z_loss", &options.auxiliary.z},
      {"router_loss", &options.auxiliary.router}};
  for (const auto& [name, value] : changes) {
    if (!fields.contains(name)) {
      std::vector<std::string> names;
      for (const auto& field : fields) names.push_back(field.first);
      Check(Invalid(UnknownName("option", name, names)));
    }
    *fields.at(name) = value;
  }
  Check(options.Check());
  return options;
}

void Configure(Layer& self, std::optional<std::vector<std::string>> frozen,
               const std::map<std::string, double>& changes) {
  const Call call(self, Call::kWrite);
  const TrainerOptions options = Changed(call.trainer().options(), changes);
  if (frozen && *frozen != call.trainer().frozen())
    Check(call.trainer().SetFrozen(*std::move(frozen)));
  call.trainer().options() = options;
}

auto Step(Layer& self, const std::map<std::string, double>& changes) {
  const Call call(self, Call::kWrite);
  const TrainerOptions options = Changed(call.trainer().options(), changes);
  for (const auto& [name, value] : changes) {
    if (!name.ends_with("_loss")) continue;
    Check(Invalid(
        name,
        " acts in backward, before the step: set it with configure_training"));
  }
  const StepReport report = Take(call.trainer().Step(call.context(), options));
  return std::tuple(report.load_ratio, report.gradient_norm);
}

auto Gradient(Layer& self, const std::string& name) {
  const ParameterSpec& spec =
      Take(self.layer().parameters().Find(name))->spec();
  Buffer values(spec.size() * SizeOf(DType::kF32));
  {
    const Call call(self, Call::kWrite);
    const std::span<float> gradient = Take(call.trainer().GradientOf(name));
    if (gradient.empty()) Check(Invalid(name, " is not being trained"));
    std::ranges::copy(gradient, values.As<float>());
  }
  return NewNumPy<float>(std::move(values), spec.shape);
}

}  // namespace

void BindTrainer(nb::class_<Layer>& layer) {
  const auto optional = nb::arg().none();
  // A converted copy would take the result.
  const auto result = nb::arg().noconvert();
  layer
      .def("forward", Forward, nb::arg(), result, optional, optional, nb::arg(),
           nb::arg(), optional)
      .def("backward", Backward, nb::arg(), result)
      .def("configure", Configure, optional, nb::arg())
      .def("step", Step)
      .def("gradient", Gradient)
      .def("zero_gradients",
           [](Layer& self) {
             Call(self, Call::kWrite).trainer().ZeroGradients();
           })
      .def("counted",
           [](Layer& self, bool lifetime) -> Load {
             const Call call(self, Call::kRead);
             const LoadStatistics& load = call.trainer().load();
             return lifetime ? load.lifetime() : load.window();
           })
      .def("reset_statistics", [](Layer& self, bool window, bool lifetime) {
        const Call call(self, Call::kWrite);
        if (window) call.trainer().load().ResetWindow();
        if (lifetime) call.trainer().load().ResetLifetime();
      });
}

}  // namespace moe::python

#include "python/binding/dense.h"

#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include "nanobind/stl/optional.h"
#include "nanobind/stl/string.h"
#include "python/binding/parameters.h"
#include "python/binding/threads.h"

namespace moe::python {
namespace {

using Stream = std::optional<uintptr_t>;

Format Named(const std::string& weights) {
  LayerConfig config;
  Check(config.SetWeights(weights));
  return config.experts.weights;
}

// y = x . W^T or, `turned`, the f32 product x . W.
void Multiply(Dense& self, const Array& x, const Array& y, bool turned,
              int threads, Stream stream) {
  const Turn turn = self.Begin(Turn::kRead, threads, stream);
  const ConstTensor rows = ReadRows("the input", Input(x), turn.scratch());
  const Tensor result = WriteRows("y", Output(y));
  Check(turned ? self.layer().BackwardInput(turn.context(), rows, result)
               : self.layer().Forward(turn.context(), rows, result));
}

// y = x . W^T in main memory, where W lies by rows or by columns.
void MultiplyBorrowed(const Input& x, const Array& weight, const Output& y,
                      int threads) {
  const ArrayView values = ViewOf("weight", weight, /*interleaved=*/false);
  const Unlocked unlocked;
  Context& context = HostThreads(threads);
  const Arena::Scope scope(context.scratch());
  DenseLayer layer = Take(DenseLayer::Create(
      {weight.shape_ptr()[1], weight.shape_ptr()[0], Format::Of(values.type)}));
  Check(layer.weight().Borrow(context, values));
  Check(layer.Forward(context, ReadRows("the input", x, context.scratch()),
                      WriteRows("y", y)));
}

}  // namespace

Dense Dense::Create(int64_t inputs, int64_t outputs, const std::string& weights,
                    int scale_group, bool on_gpu) {
  DenseConfig config = {inputs, outputs, Named(weights)};
  config.weights.scale_group = scale_group;
  if (on_gpu) config.backend.type = "cuda";
  return Dense(Take(DenseLayer::Create(config)));
}

void BindDense(nb::module_& module) {
  const auto given = nb::arg().noconvert();
  nb::class_<Dense> dense(module, "Dense");
  BindParameters(dense);
  dense.def_static("create", Dense::Create)
      .def("multiply", Multiply, given, given, given, given, nb::arg().none());
  module.def("multiply", MultiplyBorrowed, given, given, given, given);
  module.def("can_round_to", [](const std::string& weights) {
    return Named(weights).can_encode();
  });
  module.attr("LARGEST_WIDTH") = kLargestWidth;
}

}  // namespace moe::python

// Reading and writing the parameters of a Layer or of a Dense.

#ifndef PYTHON_BINDING_PARAMETERS_H_
#define PYTHON_BINDING_PARAMETERS_H_

#include <cstdint>
#include <map>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "moe/parameters/parameter_set.h"
#include "nanobind/stl/map.h"
#include "nanobind/stl/string.h"
#include "nanobind/stl/tuple.h"
#include "nanobind/stl/vector.h"
#include "python/binding/turn.h"

namespace moe::python {

using Values = nb::ndarray<nb::ro, nb::c_contig, nb::device::cpu>;

// From f32 or bf16 values, or from the uint32 words of the parameter's format.
absl::Status Store(Context& context, Parameter& parameter,
                   const Values& values);

std::vector<int64_t> EncodedShape(const ParameterSpec& spec);

// All of a parameter. Subnormal bf16 values may become 0.
Buffer ReadWords(Context& context, const Parameter& parameter);
Buffer ReadValues(Context& context, const Parameter& parameter, DType type);

// A parameter's shape, whether it is trainable, its words' shape, its format,
// that format's scale group, and whether it lies under an adapter.
using Spec = std::tuple<std::vector<int64_t>, bool, std::vector<int64_t>,
                        std::string, int, bool>;
std::map<std::string, Spec> SpecsOf(const ParameterSet& parameters);

template <typename Holder>
void BindParameters(nb::class_<Holder>& holder) {
  holder.def("specs", [](Holder& self) { return SpecsOf(self.parameters()); })
      .def("read",
           [](Holder& self, const std::string& name, bool encoded) {
             const Parameter& from = *Take(self.parameters().Find(name));
             if (encoded) {
               Buffer words =
                   ReadWords(self.Begin(Turn::kRead).context(), from);
               return NewNumPy<uint32_t>(std::move(words),
                                         EncodedShape(from.spec()));
             }
             Buffer values = ReadValues(self.Begin(Turn::kRead).context(), from,
                                        DType::kF32);
             return NewNumPy<float>(std::move(values), from.spec().shape);
           })
      .def("read_bfloat16",
           [](Holder& self, const std::string& name) {
             const Parameter& from = *Take(self.parameters().Find(name));
             Buffer values = ReadValues(self.Begin(Turn::kRead).context(), from,
                                        DType::kBF16);
             return NewNumPy<uint16_t>(std::move(values), from.spec().shape);
           })
      .def("write", [](Holder& self, const std::string& name,
                       const Values& values, int threads) {
        Check(Store(self.Begin(Turn::kWrite, threads).context(),
                    *Take(self.parameters().Find(name)), values));
      });
}

}  // namespace moe::python

#endif  // PYTHON_BINDING_PARAMETERS_H_

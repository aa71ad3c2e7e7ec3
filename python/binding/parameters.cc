#include "python/binding/parameters.h"

#include <cstdint>
#include <cstring>
#include <map>
#include <span>
#include <string>
#include <tuple>
#include <vector>

#include "moe/base/status.h"
#include "moe/io/stored_layer.h"
#include "moe/parameters/row_ranges.h"
#include "moe/simd/rows.h"

namespace moe::python {
namespace {

// Calls body(reader, range, its first row in the result, scratch).
template <typename Body>
Buffer ReadAll(Context& context, const Parameter& parameter, int64_t row_bytes,
               const Body& body) {
  const ParameterSpec& spec = parameter.spec();
  if (!parameter.has_values()) Check(Invalid(spec.name, " has no values"));
  Buffer all(spec.groups() * spec.rows() * row_bytes);
  const RowReader read = parameter.OpenReader();
  std::vector<Arena> scratch(context.workers());
  Check(ForEachRange(context, spec, [&](RowRange range, int worker) {
    const Arena::Scope scope(scratch[worker]);
    const int64_t row = range.group * spec.rows() + range.first;
    return body(read, range, all.As<char>() + row * row_bytes, scratch[worker]);
  }));
  return all;
}

}  // namespace

std::vector<int64_t> EncodedShape(const ParameterSpec& spec) {
  return {spec.groups(), spec.rows(), spec.row_words()};
}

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

Buffer ReadWords(Context& context, const Parameter& parameter) {
  return ReadAll(
      context, parameter, parameter.spec().row_words() * 4,
      [](const RowReader& read, RowRange range, void* to, Arena& scratch) {
        return read(range, static_cast<uint32_t*>(to), scratch);
      });
}

Buffer ReadValues(Context& context, const Parameter& parameter, DType type) {
  const ParameterSpec& spec = parameter.spec();
  return ReadAll(
      context, parameter, spec.cols() * SizeOf(type),
      [&](const RowReader& read, RowRange range, void* to, Arena& scratch) {
        const auto values = scratch.Allocate<float>(range.count * spec.cols());
        MOE_RETURN_IF_ERROR(
            moe::ReadValues(spec, read, range, values, scratch));
        ConvertRow(DType::kF32, values.data(), type, to, std::ssize(values));
        return absl::OkStatus();
      });
}

std::map<std::string, Spec> SpecsOf(const ParameterSet& parameters) {
  std::map<std::string, Spec> specs;
  for (const ParameterSpec& spec : parameters.Specs()) {
    specs[spec.name] = {spec.shape,
                        spec.trainable,
                        EncodedShape(spec),
                        std::string(spec.format.name()),
                        spec.format.scale_group,
                        spec.frozen};
  }
  return specs;
}

}  // namespace moe::python

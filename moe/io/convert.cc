#include "moe/io/convert.h"

#include <cmath>
#include <cstdint>
#include <functional>
#include <span>

#include "moe/base/status.h"
#include "moe/simd/rows.h"

namespace moe {
namespace {

struct ConvertingReader {
  absl::Status operator()(RowRange range, uint32_t* words,
                          Arena& scratch) const {
    const int64_t cols = from.cols();
    const Arena::Scope scope(scratch);
    const std::span<float> values = scratch.Allocate<float>(range.count * cols);
    const std::span<float> errors = scratch.Allocate<float>(cols);
    MOE_RETURN_IF_ERROR(ReadValues(from, read, range, values, scratch));
    Rounding rounding{.weights = std::ssize(values)};
    to.EncodeRows(values, cols, words);
    if (!report) return absl::OkStatus();
    for (int64_t i = 0; i < range.count; ++i, words += to.RowWords(cols)) {
      const std::span<const float> row = values.subspan(i * cols, cols);
      to.Decode(words, errors);
      AddScaled(-1, DType::kF32, row.data(), errors);
      rounding.squared_weights += Dot(DType::kF32, row.data(), row);
      rounding.squared_errors += Dot(DType::kF32, errors.data(), errors);
      if (!std::isfinite(rounding.squared_errors)) {
        return Invalid("row ", range.first + i, " of expert ", range.group,
                       " in ", from.name,
                       " has a weight that is not finite in ", to.name());
      }
    }
    report(rounding);
    return absl::OkStatus();
  }

  ParameterSpec from;
  Format to;
  StoredParameter::Reader read;
  std::function<void(const Rounding&)> report;
};

}  // namespace

void Rounding::operator+=(const Rounding& other) {
  weights += other.weights;
  squared_weights += other.squared_weights;
  squared_errors += other.squared_errors;
}

double Rounding::RelativeError() const {
  return squared_errors == 0 ? 0 : std::sqrt(squared_errors / squared_weights);
}

absl::StatusOr<StoredParameter> Convert(
    const StoredParameter& parameter, const Format& format,
    const std::function<void(const Rounding&)>& report) {
  if (parameter.spec.format == format) return parameter;
  if (!format.can_encode()) {
    return Invalid(parameter.spec.name, " is ", parameter.spec.format.name(),
                   ", and nothing can be converted to ", format.name());
  }
  StoredParameter converted = parameter;
  converted.spec.format = format;
  converted.open = [parameter, format, report] {
    return ConvertingReader{parameter.spec, format, parameter.open(), report};
  };
  return converted;
}

}  // namespace moe

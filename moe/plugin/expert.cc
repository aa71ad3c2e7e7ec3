#include "moe/plugin/expert.h"

#include <cmath>
#include <cstdint>
#include <string>
#include <string_view>

#include "absl/strings/str_cat.h"

namespace moe {

Linear Expert::Setup::AddLinear(std::string_view name,
                                const LinearShape& shape) const {
  const std::string full_name = absl::StrCat(prefix, ".", name);
  const int64_t rows = shape.outputs * (shape.gated ? 2 : 1);
  const std::string key = absl::StrCat(name, kOwnFormatSuffix);
  const Format format =
      ReadFormatName(options, key, weights, "this matrix's format, if another");
  Linear linear;
  linear.weight = parameters.Add(backend.NewMatrix({
      .name = full_name,
      .shape = {count, rows, shape.inputs},
      .format = format,
      .gated = shape.gated,
      .per_expert = routed,
      .initial_deviation = 1 / std::sqrt(static_cast<float>(shape.inputs)),
      .frozen = shape.frozen,
  }));
  if (shape.bias) {
    linear.bias = parameters.AddHost({.name = full_name + "_bias",
                                      .shape = {count, rows},
                                      .per_expert = routed,
                                      .frozen = shape.frozen});
  }
  return linear;
}

}  // namespace moe

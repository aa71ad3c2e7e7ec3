#include "moe/pretrained/read_dense.h"

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "moe/base/status.h"
#include "moe/pretrained/published_model.h"

namespace moe {

absl::Status StoredDense::ReadFloats(Context& context,
                                     std::span<float> values) const {
  const ParameterSpec& spec = weight.spec;
  if (std::ssize(values) != spec.size()) {
    return Invalid(spec.name, " has ", spec.size(),
                   " values, but there is room for ", values.size());
  }
  const StoredParameter::Reader read = weight.open();
  std::vector<Arena> scratch(context.workers());
  return context.TryTasks(spec.ranges(), [&](int64_t index, int worker) {
    const RowRange range = spec.Range(index);
    return ReadValues(
        spec, read, range,
        values.subspan(range.first * inputs(), range.count * inputs()),
        scratch[worker]);
  });
}

absl::StatusOr<StoredDense> ReadDense(const StoredModel& model,
                                      std::string_view name) {
  const auto* published =
      dynamic_cast<const pretrained::PublishedModel*>(&model);
  if (published == nullptr) {
    return absl::NotFoundError(absl::StrCat(
        "the model holds only MoE layers, and so no \"", name, "\""));
  }
  return CatchFailures([&] { return published->Dense(name); });
}

}  // namespace moe

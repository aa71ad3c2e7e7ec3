#include "moe/pretrained/read_module.h"

#include <algorithm>
#include <string>
#include <string_view>

#include "moe/base/status.h"
#include "moe/pretrained/block.h"
#include "moe/pretrained/sources.h"

namespace moe::pretrained {
namespace {

constexpr char kWeight[] = "weight";
// What a module may hold that has no bearing on its weight. Most are for
// rounding attention's cache.
constexpr std::string_view kUnrelated[] = {"bias",    "k_bias", "k_scale",
                                           "q_scale", "v_bias", "v_scale"};

}  // namespace

absl::StatusOr<StoredDense> ReadModule(const Shards& shards,
                                       const Schemes& schemes,
                                       std::string_view module) {
  const std::string prefix = absl::StrCat(module, ".");
  Block block(shards, {prefix, ""});
  if (!block.HasAnyUnder(""))
    return shards.Lacks(absl::StrCat("module \"", module, "\""));
  absl::StatusOr<Matrix> matrix = [&]() -> absl::StatusOr<Matrix> {
    MOE_ASSIGN_OR_RETURN(const StoredTensor weight,
                         schemes.Unpacked(block, kWeight));
    const Shape& shape = weight.shape;
    if (shape.empty() || shape.size() > 2 || weight.size() == 0) {
      return weight.Error(absl::StrCat("has shape ", ShapeText(shape),
                                       ", but must be a matrix"));
    }
    return schemes.Take(block, kWeight,
                        {weight.size() / shape.back(), shape.back()});
  }();
  // The module is there, so a part that it lacks is a fault.
  if (absl::IsNotFound(matrix.status()))
    return Invalid(matrix.status().message());
  MOE_RETURN_IF_ERROR(matrix.status());

  StoredDense dense{.weight = Bind({.name = prefix + kWeight,
                                    .shape = {matrix->rows, matrix->cols},
                                    .format = matrix->ExactFormat()},
                                   {{*matrix}}),
                    .quantized = matrix->encoding != Encoding::kFloats};
  for (const std::string_view name : shards.Under(prefix)) {
    if (block.WasTaken(name)) {
      dense.tensors.emplace_back(name);
    } else if (dense.quantized &&
               std::ranges::count(kUnrelated, name.substr(prefix.size())) ==
                   0) {
      MOE_ASSIGN_OR_RETURN(const StoredTensor tensor,
                           shards.Get(std::string(name)));
      return tensor.Error(
          "belongs to a way of quantising that is not supported");
    }
  }
  return dense;
}

}  // namespace moe::pretrained

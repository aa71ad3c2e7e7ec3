// A whole model's matrices by their stored names, for a host that builds the
// model itself. Nothing is read but headers, and what is returned does not
// depend on the life of this object.

#ifndef MOE_PRETRAINED_MODEL_WEIGHTS_H_
#define MOE_PRETRAINED_MODEL_WEIGHTS_H_

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "moe/io/stored_layer.h"
#include "moe/pretrained/read_dense.h"

namespace moe {

// The routed experts of one layer, with their values as they are stored.
struct RoutedExperts {
  // Takes those of a layer's parameters that each expert has.
  static RoutedExperts Of(const StoredLayer& layer, std::string block,
                          std::vector<std::string> tensors);

  // "experts.gate_up" or "experts.up", "experts.down", and any biases.
  std::vector<StoredParameter> parameters;
  std::string block;                 // Such as "model.layers.3.mlp.".
  std::vector<std::string> tensors;  // That hold them. There is at least one.
};

class ModelWeights {
 public:
  // As OpenModel, but not a layer file.
  static absl::StatusOr<std::unique_ptr<ModelWeights>> Open(
      const std::filesystem::path& path);

  virtual ~ModelWeights() = default;

  virtual absl::StatusOr<std::vector<RoutedExperts>> Experts() const = 0;

  // What Dense may take: all that is stored quantised, and perhaps more.
  virtual std::vector<std::string> DenseNames() const = 0;
  // As ReadDense.
  virtual absl::StatusOr<StoredDense> Dense(std::string_view name) const = 0;
};

}  // namespace moe

#endif  // MOE_PRETRAINED_MODEL_WEIGHTS_H_

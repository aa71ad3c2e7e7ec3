// A model in someone else's layout, which holds more than MoE layers.

#ifndef MOE_PRETRAINED_PUBLISHED_MODEL_H_
#define MOE_PRETRAINED_PUBLISHED_MODEL_H_

#include <string_view>

#include "absl/status/statusor.h"
#include "moe/io/stored_layer.h"
#include "moe/pretrained/read_dense.h"

namespace moe::pretrained {

class PublishedModel : public StoredModel {
 public:
  // For ReadDense.
  virtual absl::StatusOr<StoredDense> Dense(std::string_view name) const = 0;
};

}  // namespace moe::pretrained

#endif  // MOE_PRETRAINED_PUBLISHED_MODEL_H_

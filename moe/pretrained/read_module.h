// The weight of one linear module of a checkpoint, from headers alone.

#ifndef MOE_PRETRAINED_READ_MODULE_H_
#define MOE_PRETRAINED_READ_MODULE_H_

#include <string_view>

#include "absl/status/statusor.h"
#include "moe/pretrained/read_dense.h"
#include "moe/pretrained/schemes.h"
#include "moe/pretrained/shards.h"

namespace moe::pretrained {

absl::StatusOr<StoredDense> ReadModule(const Shards& shards,
                                       const Schemes& schemes,
                                       std::string_view module);

}  // namespace moe::pretrained

#endif  // MOE_PRETRAINED_READ_MODULE_H_

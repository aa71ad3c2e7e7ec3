// Checks on what a caller passes to a layer. Messages name the argument.

#ifndef MOE_LAYER_CHECKS_H_
#define MOE_LAYER_CHECKS_H_

#include <cstdint>
#include <string_view>

#include "absl/status/status.h"
#include "moe/base/arena.h"
#include "moe/base/context.h"
#include "moe/base/tensor.h"
#include "moe/config/config.h"
#include "moe/routing/batch.h"

namespace moe {

absl::Status CheckShape(std::string_view name, ConstTensor tensor, int64_t rows,
                        int64_t cols);

absl::Status CheckBatch(const Batch& batch, const LayerConfig& config,
                        Arena& scratch);

// The arrays of a batch that the host reads, whichever side the layer runs on.
absl::Status CheckInMainMemory(const Context& context, const Batch& batch);

absl::Status CheckSlotRouting(const SlotRouting& routing, int64_t tokens);

}  // namespace moe

#endif  // MOE_LAYER_CHECKS_H_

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
#include "moe/plugin/router.h"
#include "moe/routing/batch.h"

namespace moe {

absl::Status CheckShape(std::string_view name, ConstTensor tensor, int64_t rows,
                        int64_t cols);

// An f32 tensor of that shape.
absl::Status CheckFloats(std::string_view name, ConstTensor tensor,
                         int64_t rows, int64_t cols);

// All but its input, for that many tokens.
absl::Status CheckBatch(const Batch& batch, int64_t tokens,
                        const LayerConfig& config, const RouterTraits& traits,
                        Arena& scratch);

// The arrays of a batch that the host reads, whichever side the layer runs on.
absl::Status CheckInMainMemory(const Context& context, const Batch& batch);

absl::Status CheckWeightGradients(size_t entries, size_t assignments);

absl::Status CheckSlotRouting(const SlotRouting& routing, int64_t tokens);

}  // namespace moe

#endif  // MOE_LAYER_CHECKS_H_

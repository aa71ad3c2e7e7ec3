#include "moe/layer/checks.h"

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <limits>
#include <span>
#include <string_view>
#include <utility>

#include "moe/base/status.h"

namespace moe {
namespace {

// A plan names tokens in 32 bits.
constexpr int64_t kMostTokens = std::numeric_limits<int32_t>::max();

absl::Status CheckOnePerToken(std::string_view name, int64_t size,
                              int64_t tokens) {
  if (size == 0 || size == tokens) return absl::OkStatus();
  return Invalid(name, " has ", size, " entries, but there are ", tokens,
                 " tokens");
}

}  // namespace

absl::Status CheckShape(std::string_view name, ConstTensor tensor, int64_t rows,
                        int64_t cols) {
  if (tensor.rows != rows || tensor.cols != cols) {
    return Invalid(name, " is [", tensor.rows, ", ", tensor.cols,
                   "], but must be [", rows, ", ", cols, "]");
  }
  if (rows > 0 && tensor.data == nullptr) return Invalid(name, " has no data");
  if (tensor.stride < cols) {
    return Invalid(name, " has a stride of ", tensor.stride, ", less than its ",
                   cols, " columns");
  }
  return absl::OkStatus();
}

absl::Status CheckBatch(const Batch& batch, const LayerConfig& config,
                        Arena& scratch) {
  const int64_t tokens = batch.x.rows;
  if (tokens < 0 || tokens > kMostTokens) {
    return Invalid("the input has ", tokens,
                   " tokens, but must have from 0 to ", kMostTokens);
  }
  MOE_RETURN_IF_ERROR(CheckShape("the input", batch.x, tokens, config.d_model));
  MOE_RETURN_IF_ERROR(
      CheckOnePerToken("the mask", std::ssize(batch.mask), tokens));
  MOE_RETURN_IF_ERROR(
      CheckOnePerToken("token_ids", std::ssize(batch.token_ids), tokens));
  MOE_RETURN_IF_ERROR(CheckSequenceOffsets(batch.sequence_offsets, tokens));
  if (batch.replay == nullptr) return absl::OkStatus();
  return Within("replay",
                batch.replay->Check(tokens, config.routing_choices(), scratch));
}

absl::Status CheckInMainMemory(const Context& context, const Batch& batch) {
  for (const auto& [name, data] :
       std::initializer_list<std::pair<const char*, const void*>>{
           {"the mask", batch.mask.data()},
           {"token_ids", batch.token_ids.data()},
           {"sequence_offsets", batch.sequence_offsets.data()},
           {"the routing", batch.replay == nullptr
                               ? nullptr
                               : batch.replay->experts.data()}}) {
    if (context.DeviceHolds(data))
      return Invalid(name, " must be in main memory");
  }
  return absl::OkStatus();
}

absl::Status CheckSlotRouting(const SlotRouting& routing, int64_t tokens) {
  const int64_t size = std::ssize(routing.experts);
  if (routing.slots < 1 || size % routing.slots != 0 ||
      size / routing.slots != tokens || std::ssize(routing.weights) != size) {
    return Invalid("the routing has ", size, " ids and ",
                   routing.weights.size(), " weights, but must have ",
                   routing.slots, " of each, at least 1, for each of ", tokens,
                   " tokens");
  }
  return absl::OkStatus();
}

}  // namespace moe

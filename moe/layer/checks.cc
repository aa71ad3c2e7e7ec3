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

absl::Status CheckFloats(std::string_view name, ConstTensor tensor,
                         int64_t rows, int64_t cols) {
  if (tensor.type != DType::kF32) return Invalid(name, " must be f32");
  return CheckShape(name, tensor, rows, cols);
}

absl::Status CheckBatch(const Batch& batch, int64_t tokens,
                        const LayerConfig& config, const RouterTraits& traits,
                        Arena& scratch) {
  if (tokens < 0 || tokens > kMostTokens) {
    return Invalid("the input has ", tokens,
                   " tokens, but must have from 0 to ", kMostTokens);
  }
  MOE_RETURN_IF_ERROR(
      CheckOnePerToken("the mask", std::ssize(batch.mask), tokens));
  MOE_RETURN_IF_ERROR(
      CheckOnePerToken("token_ids", std::ssize(batch.token_ids), tokens));
  MOE_RETURN_IF_ERROR(CheckSequenceOffsets(batch.sequence_offsets, tokens));
  const int64_t sequences = SequencesIn(batch.sequence_offsets);
  for (const int64_t size :
       {std::ssize(batch.router_state), std::ssize(batch.next_router_state)}) {
    if (size == 0 || size == sequences * traits.state_size) continue;
    return Invalid("the router's state has ", size, " values, but \"",
                   config.router.type, "\" keeps ", traits.state_size,
                   " for each of ", sequences, " sequences");
  }
  if (!batch.resident.empty() &&
      std::ssize(batch.resident) != config.routing_choices()) {
    return Invalid("resident has ", batch.resident.size(),
                   " entries, but there are ", config.routing_choices(),
                   " experts");
  }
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
           {"the router's state", batch.router_state.data()},
           {"the router's next state", batch.next_router_state.data()},
           {"resident", batch.resident.data()},
           {"the routing", batch.replay == nullptr
                               ? nullptr
                               : batch.replay->experts.data()}}) {
    if (context.DeviceHolds(data))
      return Invalid(name, " must be in main memory");
  }
  return absl::OkStatus();
}

absl::Status CheckWeightGradients(size_t entries, size_t assignments) {
  if (entries == assignments) return absl::OkStatus();
  return Invalid("the weights' gradient has ", entries, " entries for ",
                 assignments, " assignments");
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

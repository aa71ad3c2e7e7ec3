#include "moe/layer/checks.h"

#include <algorithm>
#include <cstdint>
#include <limits>
#include <span>
#include <string_view>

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
  const std::span<const int64_t> starts = batch.sequence_offsets;
  if (!starts.empty() && (starts.front() != 0 || starts.back() != tokens ||
                          !std::ranges::is_sorted(starts))) {
    return Invalid("sequence_offsets must rise from 0 to the ", tokens,
                   " tokens");
  }
  if (batch.replay == nullptr) return absl::OkStatus();
  return Within("replay",
                batch.replay->Check(tokens, config.routing_choices(), scratch));
}

}  // namespace moe

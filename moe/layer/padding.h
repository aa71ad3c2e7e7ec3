// Takes a batch's padding out on the way into a layer and puts it back on the
// way out, so that no router, expert or backend can get a mask wrong.

#ifndef MOE_LAYER_PADDING_H_
#define MOE_LAYER_PADDING_H_

#include <algorithm>
#include <cstdint>
#include <span>

#include "moe/base/context.h"
#include "moe/base/tensor.h"
#include "moe/routing/batch.h"
#include "moe/routing/routing.h"

namespace moe {

template <typename T>
std::span<const T> CopyOf(std::span<const T> values, Arena& arena) {
  const std::span<T> copy = arena.Allocate<T>(std::ssize(values));
  std::ranges::copy(values, copy.begin());
  return copy;
}

// A view of memory in an arena, as are the results of its methods. The callers'
// tensors may be on either side; the real tokens' are on the context's.
class Padding {
 public:
  Padding() = default;
  // `mask` is empty or has `tokens` entries.
  Padding(int64_t tokens, std::span<const uint8_t> mask, Arena& arena);

  int64_t tokens() const { return tokens_; }
  int64_t real_tokens() const { return any() ? real_before_.back() : tokens_; }
  bool any() const { return !real_before_.empty(); }

  // A copy of the real tokens' rows.
  ConstTensor CopyRealRows(Context& context, ConstTensor all,
                           Arena& arena) const;
  // The same, but with no copy if none is needed.
  ConstTensor RealRows(Context& context, ConstTensor all, Arena& arena) const;

  // A copy of all but the input, for the real tokens. `batch` is valid.
  Batch RealBatch(const Batch& batch, Arena& arena) const;

  // A routing of the real tokens, as one of all the tokens.
  Routing WithPadding(const Routing& real, Arena& arena) const;

  // Zeroed rows in which to sum the real tokens' part of `result`: `result`
  // itself if it is f32 or of type `narrowest`, and can serve while `input` is
  // being read. Otherwise they are f32. Absent if `result` is.
  Tensor NewAccumulator(Context& context, Tensor result, ConstTensor input,
                        DType narrowest) const;
  // Moves the sum to `result`, whose padding becomes zero.
  void StoreAccumulator(Context& context, ConstTensor sum, Tensor result) const;

 private:
  int64_t RealBefore(int64_t token) const {
    return any() ? real_before_[token] : token;
  }
  bool IsReal(int64_t token) const {
    return RealBefore(token + 1) > RealBefore(token);
  }
  Routing RealRouting(const Routing& all, Arena& arena) const;

  // For DeviceKernels::CopyRows, in scratch memory: the token of each real row,
  // and the real row of each token.
  std::span<const int64_t> RealTokensOn(Context& context) const;
  std::span<const int64_t> RealRowsOn(Context& context) const;

  int64_t tokens_ = 0;
  std::span<const int64_t> real_before_;  // [T + 1], or empty with no padding.
};

}  // namespace moe

#endif  // MOE_LAYER_PADDING_H_

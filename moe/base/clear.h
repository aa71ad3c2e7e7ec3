#ifndef MOE_BASE_CLEAR_H_
#define MOE_BASE_CLEAR_H_

#include <cstdint>

#include "moe/base/context.h"
#include "moe/base/tensor.h"

namespace moe {

// Fills a tensor in main memory with zeros, on the context's threads.
inline void Clear(const Context& context, Tensor tensor) {
  context.ForRanges(
      tensor.rows, tensor.cols, [&](int64_t begin, int64_t end, int) {
        context.stream()->FillWithZeros({tensor.At(begin), tensor.type,
                                         end - begin, tensor.cols,
                                         tensor.stride});
      });
}

}  // namespace moe

#endif  // MOE_BASE_CLEAR_H_

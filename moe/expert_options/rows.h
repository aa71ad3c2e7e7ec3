// Work on whole rows, for the wrappers in this folder. The results have the
// same bits for any number of threads.

#ifndef MOE_EXPERT_OPTIONS_ROWS_H_
#define MOE_EXPERT_OPTIONS_ROWS_H_

#include <cstdint>
#include <span>

#include "moe/base/context.h"
#include "moe/base/tensor.h"

namespace moe {

// Row i is row `rows[i]` of `tensor`, or row i if `rows` is empty.
template <typename T>
struct Picked {
  auto At(int64_t i, int64_t col = 0) const {
    return tensor.At(rows.empty() ? i : rows[i], col);
  }

  T tensor;
  std::span<const int32_t> rows = {};
};

// Sets an f32 tensor to zero, and returns it.
Tensor Zeroed(Context& context, Tensor tensor);

// An f32 tensor of zeros, in the context's scratch memory.
Tensor ScratchZeros(Context& context, int64_t rows, int64_t cols);

// to[i] += weights[i] * from[i], for each i below `count` in turn. `to` is f32.
// Empty weights are all 1.
void AddRows(Context& context, int64_t count, Picked<ConstTensor> from,
             std::span<const float> weights, Picked<Tensor> to);

// products[i] = a[i] . b[i]
void DotRows(Context& context, Picked<ConstTensor> a, Picked<ConstTensor> b,
             std::span<float> products);

}  // namespace moe

#endif  // MOE_EXPERT_OPTIONS_ROWS_H_

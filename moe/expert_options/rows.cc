#include "moe/expert_options/rows.h"

#include <algorithm>
#include <cstdint>
#include <span>

#include "moe/simd/rows.h"

namespace moe {

Tensor Zeroed(Context& context, Tensor tensor) {
  context.ForRanges(tensor.rows, tensor.cols,
                    [&](int64_t begin, int64_t end, int) {
                      for (int64_t row = begin; row < end; ++row) {
                        std::fill_n(tensor.Row(row), tensor.cols, 0.0F);
                      }
                    });
  return tensor;
}

Tensor ScratchZeros(Context& context, int64_t rows, int64_t cols) {
  return Zeroed(context,
                context.scratch().AllocateTensor(DType::kF32, rows, cols));
}

// Several rows may add to one, so threads divide the columns.
void AddRows(Context& context, int64_t count, Picked<ConstTensor> from,
             std::span<const float> weights, Picked<Tensor> to) {
  constexpr int64_t kStrip = 256;
  const int64_t cols = to.tensor.cols;
  context.ForRanges(
      CeilDiv(cols, kStrip), count * kStrip,
      [&](int64_t begin, int64_t end, int) {
        const int64_t first = begin * kStrip;
        const int64_t width = std::min(cols, end * kStrip) - first;
        for (int64_t i = 0; i < count; ++i) {
          AddScaled(weights.empty() ? 1 : weights[i], from.tensor.type,
                    from.At(i, first),
                    std::span(static_cast<float*>(to.At(i, first)), width));
        }
      });
}

void DotRows(Context& context, Picked<ConstTensor> a, Picked<ConstTensor> b,
             std::span<float> products) {
  const int64_t cols = a.tensor.cols;
  const Arena::Scope scope(context.scratch());
  const PerWorker<float> widened(context, cols);
  context.ForRanges(
      std::ssize(products), cols, [&](int64_t begin, int64_t end, int worker) {
        for (int64_t i = begin; i < end; ++i) {
          ConvertRow(b.tensor.type, b.At(i), DType::kF32,
                     widened[worker].data(), cols);
          products[i] = Dot(a.tensor.type, a.At(i), widened[worker]);
        }
      });
}

}  // namespace moe

#include "backends/highway/prepare.h"

#include <algorithm>
#include <cstdint>

namespace moe {
namespace {

template <typename T>
void StoreInOrder(const PlainOutputs& outputs, const void* source, void* row) {
  const T* from = static_cast<const T*>(source);
  for (int64_t panel = 0; panel < outputs.order.panels(); ++panel) {
    for (int64_t half = 0; half < 2; ++half, from += kHalfPanel) {
      const auto [first, count, step] = outputs.HalfOf(panel, half);
      T* to = static_cast<T*>(row) + first;
      if (step == 1) {
        std::copy_n(from, count, to);
      } else {
        for (int64_t i = 0; i < count; ++i) to[i * step] = from[i];
      }
    }
  }
}

}  // namespace

ConstTensor PrepareInput(Context& context, const InputLayout& layout,
                         ConstTensor source, int64_t reads) {
  // Rows a large power of two apart evict each other from the caches. A padded
  // copy pays if there are many of them, each read often.
  const bool crowded = source.stride * SizeOf(source.type) % 1024 == 0 &&
                       source.rows > 8 * kTileRows && reads >= 8 * source.rows;
  if (layout.Accepts(source.type) && !crowded) return source;
  const DType type = layout.integer() ? DType::kF32 : layout.type();
  Tensor prepared = context.scratch().AllocateTensor(
      type, source.rows, layout.row_words() * 4 / SizeOf(type));
  context.ForRanges(source.rows, source.cols,
                    [&](int64_t begin, int64_t end, int /*worker*/) {
                      for (int64_t row = begin; row < end; ++row) {
                        layout.PrepareRow(
                            source.type, source.At(row),
                            static_cast<uint32_t*>(prepared.At(row)));
                      }
                    });
  if (!layout.integer()) prepared.cols = source.cols;
  return prepared;
}

ConstTensor InStoredOrder(Context& context, const PlainOutputs& outputs,
                          ConstTensor source) {
  const Tensor ordered = context.scratch().AllocateTensor(
      source.type, source.rows, outputs.order.rows());
  const auto store =
      source.type == DType::kF32 ? StoreInOrder<float> : StoreInOrder<BFloat16>;
  context.ForRanges(source.rows, source.cols,
                    [&](int64_t begin, int64_t end, int /*worker*/) {
                      for (int64_t row = begin; row < end; ++row)
                        store(outputs, source.At(row), ordered.At(row));
                    });
  return ordered;
}

}  // namespace moe

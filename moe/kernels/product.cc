#include "moe/kernels/product.h"

#include <algorithm>
#include <cstdint>

namespace moe {

BlockProduct Product::Begin(const ProductJob& job, Workspace& workspace,
                            int64_t panels) {
  const int64_t rows = job.inputs.count;
  for (int64_t r = 0; r < rows + kSpareRows; ++r) {
    workspace.input_rows[r] =
        static_cast<const uint32_t*>(job.inputs.At(std::min(r, rows - 1), 0));
  }
  for (int64_t r = 0; r < rows * panels; ++r)
    workspace.sum_rows[r] = workspace.sums + r * kPanel;
  return {
      .rows = rows, .inputs = workspace.input_rows, .sums = workspace.sum_rows};
}

Tiles FloatTilesFor(const Format& format) {
  return Tiles::For(format.scalar().value_or(Scalar::kBF16) == Scalar::kBF16
                        ? DType::kBF16
                        : DType::kF32);
}

}  // namespace moe

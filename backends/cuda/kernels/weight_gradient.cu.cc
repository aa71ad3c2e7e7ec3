#include "backends/cuda/kernels/weight_gradient.h"

#include <algorithm>
#include <cstdint>

#include "backends/cuda/kernels/launch.h"
#include "backends/cuda/products.h"

namespace moe::cuda {
namespace {

// One small matrix with many rows, such as a router's, has too few tiles to
// fill a GPU. Its rows are cut into parts, whose sums are added afterwards.
int PartsFor(const Context& context, const Plan& plan, int64_t rows,
             int64_t cols) {
  constexpr int64_t kShortestPart = 256;
  constexpr int64_t kMostParts = 16;
  if (!plan.offsets.empty()) return 1;
  const int64_t tiles = CeilDiv(rows, 128) * CeilDiv(cols, 256);
  return static_cast<int>(
      std::clamp<int64_t>(std::min(GpuOf(context).multiprocessors() / tiles,
                                   plan.rows() / kShortestPart),
                          1, kMostParts));
}

}  // namespace

void FindWeightGradient(Context& context, const Plan& plan,
                        PlanRows grad_outputs, PlanRows inputs,
                        const WeightGradient& gradient, int terms) {
  const int64_t cols = inputs.tensor.cols;
  const int parts = PartsFor(context, plan, grad_outputs.tensor.cols, cols);
  const PlanView view(plan, parts);
  const Products& products = Products::For(context, inputs.tensor.type);
  const Tensor target = gradient.values;
  const int64_t rows = target.rows / plan.groups();
  const int64_t padded_rows = grad_outputs.tensor.cols / terms;
  const int summands = parts * terms;
  const bool overwrite = gradient.overwrite;
  const bool gemm_can_store = target.type == DType::kF32 ||
                              (overwrite && target.type == inputs.tensor.type);
  if (gemm_can_store && summands == 1 && rows == padded_rows &&
      target.cols == cols && IsAligned(target)) {
    return products.SumOuterProducts(context, view, grad_outputs, inputs,
                                     target, overwrite);
  }
  const Arena::Scope scope(context.scratch());
  const Tensor padded = context.scratch().AllocateTensor(
      DType::kF32, plan.groups() * summands * padded_rows, cols);
  products.SumOuterProducts(context, view, grad_outputs, inputs, padded, true);
  const Rows from(padded);
  const Rows to(target);
  ForEachVector(
      context, target.rows, target.cols, [=] __device__(int64_t row, int col) {
        const int64_t first = row / rows * summands * padded_rows + row % rows;
        Vector sum = overwrite ? Vector() : to.Load(row, col);
        for (int i = 0; i < summands; ++i)
          sum.AddScaled(1, from.Load(first + i * padded_rows, col));
        to.Store(row, col, sum);
      });
}

}  // namespace moe::cuda

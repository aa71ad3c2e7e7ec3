#include "backends/cuda/kernels/split_product.h"

#include <cstdint>

#include "backends/cuda/kernels/gpu_kernels.h"
#include "backends/cuda/kernels/launch.h"

namespace moe::cuda {
namespace {

constexpr int kTerms = 3;
constexpr DType kNarrow = DType::kBF16;

ConstTensor ValuesOf(const GpuMatrix& matrix) {
  const MatrixView view = matrix.view();
  return {view.words, DType::kF32, view.padded_rows, view.padded_cols,
          view.padded_cols};
}

// Each term starts that many rows and columns after the one before.
void Split(Context& context, ConstTensor values, Tensor terms, int64_t down,
           int across) {
  const Rows from(values);
  const Rows to(terms);
  ForEachVector(context, values.rows, values.cols,
                [=] __device__(int64_t row, int col) {
                  Vector rest = from.Load(row, col);
                  MOE_UNROLL
                  for (int i = 0; i < kTerms; ++i) {
                    const Vector term = Unpack(Pack(rest));
                    to.Store(row + i * down, col + i * across, term);
                    rest.AddScaled(-1, term);
                  }
                });
}

}  // namespace

bool SuitsSplitProduct(const Plan& plan, const GpuMatrix& matrix,
                       ConstTensor x) {
  constexpr int64_t kFewestRows = 512;
  constexpr int64_t kLargestMatrix = 16 << 20;
  return matrix.encoding() == Encoding::kF32 && x.type == kNarrow &&
         plan.offsets.empty() && plan.rows() >= kFewestRows &&
         matrix.spec().bytes() <= kLargestMatrix;
}

void SplitProduct(Context& context, const Plan& plan, ConstTensor x,
                  const GpuMatrix& matrix, const Epilogue& epilogue) {
  Arena& arena = context.scratch();
  const Arena::Scope scope(arena);
  const ConstTensor weights = ValuesOf(matrix);
  const auto outputs = static_cast<int>(weights.rows);
  const Tensor terms =
      arena.AllocateTensor(kNarrow, kTerms * weights.rows, weights.cols);
  Split(context, weights, terms, outputs, 0);
  const Tensor sums = arena.AllocateTensor(DType::kF32, x.rows, terms.rows);
  MultiplyRows(context, plan, Fitted(context, x, kNarrow, weights.cols), terms,
               sums);
  const Tensor product = Columns(sums, 0, matrix.spec().rows());
  const Rows from(sums);
  const Rows to(product);
  ForEachVector(context, x.rows, product.cols,
                [=] __device__(int64_t row, int col) {
                  Vector sum;
                  MOE_UNROLL
                  for (int i = kTerms - 1; i >= 0; --i)
                    sum.AddScaled(1, from.Load(row, col + i * outputs));
                  to.Store(row, col, sum);
                });
  ApplyEpilogue(context, plan, product, epilogue);
}

void SumSplitOuterProducts(Context& context, const Plan& plan,
                           ConstTensor grad_outputs, ConstTensor x,
                           const WeightGradient& gradient) {
  const Arena::Scope scope(context.scratch());
  const int64_t outputs = RoundUp(grad_outputs.cols, kVector);
  const Tensor terms =
      context.scratch().AllocateTensor(kNarrow, x.rows, kTerms * outputs);
  Split(context, grad_outputs, terms, 0, static_cast<int>(outputs));
  SumOuterProducts(context, plan, terms,
                   Fitted(context, x, kNarrow, RoundUp(x.cols, kVector)),
                   gradient, kTerms);
}

ConstTensor MultiplyBackRounded(Context& context, const Plan& plan,
                                ConstTensor grad_outputs,
                                const GpuMatrix& matrix) {
  const ConstTensor weights = ValuesOf(matrix);
  const Tensor product =
      context.scratch().AllocateTensor(kNarrow, plan.rows(), weights.cols);
  const ConstTensor rows = Fitted(context, grad_outputs, kNarrow, weights.rows);
  MultiplyRowsBack(context, plan, rows,
                   Fitted(context, weights, kNarrow, weights.cols), product);
  return Columns(product, 0, matrix.spec().cols());
}

}  // namespace moe::cuda

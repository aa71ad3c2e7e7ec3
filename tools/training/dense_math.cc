#include "tools/training/dense_math.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <span>

#include "absl/functional/function_ref.h"
#include "moe/simd/rows.h"
#include "moe/simd/scores.h"
#include "moe/simd/top_k.h"

namespace moe {
namespace {

constexpr float kNormEpsilon = 1e-6F;

std::span<float> RowOf(Tensor tensor, int64_t row) {
  return {tensor.Row(row), static_cast<size_t>(tensor.cols)};
}

void ForRows(Context& context, ConstTensor shape,
             absl::FunctionRef<void(int64_t row)> body) {
  context.ForRanges(shape.rows, shape.cols,
                    [&](int64_t begin, int64_t end, int /*worker*/) {
                      for (int64_t row = begin; row < end; ++row) body(row);
                    });
}

}  // namespace

RmsNorm::RmsNorm(Context& context, ConstTensor x)
    : rows(context.scratch().AllocateTensor(DType::kF32, x.rows, x.cols)),
      scales(context.scratch().Allocate<float>(x.rows)) {
  const auto width = static_cast<float>(x.cols);
  ForRows(context, x, [&](int64_t t) {
    const std::span<const float> row(x.Row(t), x.cols);
    const float squares = Dot(DType::kF32, row.data(), row);
    // A scale of 0 would hide the overflow behind a plausible loss.
    scales[t] = std::isinf(squares)
                    ? NAN
                    : 1 / std::sqrt(squares / width + kNormEpsilon);
    std::ranges::fill(RowOf(rows, t), 0.0F);
    AddScaled(scales[t], DType::kF32, row.data(), RowOf(rows, t));
  });
}

void RmsNorm::Backward(Context& context, ConstTensor grad_rows,
                       Tensor grad_x) const {
  const auto width = static_cast<float>(rows.cols);
  ForRows(context, rows, [&](int64_t t) {
    const float along =
        Dot(DType::kF32, grad_rows.Row(t), RowOf(rows, t)) / width;
    AddScaled(scales[t], DType::kF32, grad_rows.Row(t), RowOf(grad_x, t));
    AddScaled(-scales[t] * along, DType::kF32, rows.Row(t), RowOf(grad_x, t));
  });
}

double CrossEntropy(Context& context, Tensor logits,
                    std::span<const uint8_t> targets) {
  const std::span<float> losses =
      context.scratch().Allocate<float>(logits.rows);
  const PerWorker<float> softmax(context, logits.cols);
  const float share = 1 / static_cast<float>(logits.rows);
  context.ForRanges(
      logits.rows, logits.cols, [&](int64_t begin, int64_t end, int worker) {
        const std::span<float> p = softmax[worker];
        for (int64_t t = begin; t < end; ++t) {
          const std::span<float> row = RowOf(logits, t);
          Softmax(row, p);
          // By way of the best logit, since the target's p may underflow.
          int32_t best = 0;
          TopK(row, {&best, 1});
          losses[t] = row[best] - row[targets[t]] - std::log(p[best]);
          p[targets[t]] -= 1;
          std::ranges::fill(row, 0.0F);
          AddScaled(share, DType::kF32, p.data(), row);
        }
      });
  double sum = 0;
  for (const float loss : losses) sum += loss;
  return sum / static_cast<double>(logits.rows);
}

void AddRows(Context& context, ConstTensor x, Tensor y) {
  ForRows(context, x,
          [&](int64_t t) { AddScaled(1, DType::kF32, x.Row(t), RowOf(y, t)); });
}

}  // namespace moe

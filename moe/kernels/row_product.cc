#include "moe/kernels/row_product.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>

namespace moe {
namespace {

// With so many steps, a tile's inputs stay in L1 while the weights pass.
constexpr int64_t kDotSteps = 64;
// The lines that are converted together, if they must be.
constexpr int64_t kConvertedLines = 8;

}  // namespace

// The order of the work. Each turn is one block of some lines of half a panel.
class RowProduct::Walk {
 public:
  Walk(const RowProduct& product, const ProductJob& job)
      : product_(product),
        job_(job),
        lines_(product.in_place_ ? kHalfPanel : kConvertedLines),
        matrix_(job.matrix),
        panel_(job.first_panel),
        half_(product.outputs_.HalfOf(panel_, 0)) {}

  // Returns whether the panel goes on. After the job comes the next one.
  bool Advance() {
    const bool first_half = column_ < kHalfPanel;
    if (column_ % kHalfPanel + lines_ < half_.count) {
      column_ += lines_;
      return true;
    }
    if (first_half && EnterHalf(1)) return true;
    first_ += product_.block_depth_;
    if (first_ >= product_.matrix_.line_length) {
      first_ = 0;
      if (++panel_ == job_.end_panel) {
        matrix_ = job_.next_matrix;
        panel_ = job_.next_panel;
      }
    }
    EnterHalf(0);
    return first_ > 0;
  }

  bool ended() const { return matrix_ == nullptr; }
  int64_t column() const { return column_; }
  int64_t first() const { return first_; }
  int64_t count() const {
    return std::min(product_.block_depth_,
                    product_.matrix_.line_length - first_);
  }
  int64_t lines() const {
    return std::min(lines_, half_.count - column_ % kHalfPanel);
  }
  int64_t pitch() const { return half_.step * product_.matrix_.line_stride; }
  const std::byte* first_line() const {
    return matrix_ + half_.first * product_.matrix_.line_stride +
           column_ % kHalfPanel * pitch();
  }

 private:
  bool EnterHalf(int64_t half) {
    column_ = half * kHalfPanel;
    half_ = product_.outputs_.HalfOf(panel_, half);
    return half_.count > 0;
  }

  const RowProduct& product_;
  const ProductJob& job_;
  int64_t lines_;
  const std::byte* matrix_;
  int64_t panel_;
  PlainOutputs::Half half_;
  int64_t first_ = 0;
  int64_t column_ = 0;
};

RowProduct::RowProduct(const PlainMatrix& matrix, const PlainOutputs& outputs,
                       const Tiles& tiles)
    : Product({tiles.type(), matrix.line_length},
              kPanel * matrix.BytesOf(0, matrix.line_length).count),
      matrix_(matrix),
      outputs_(outputs),
      tiles_(RowTiles::For(tiles.instruction())),
      block_depth_(kDotSteps * tiles_.step_weights),
      in_place_(matrix.rounded ? tiles.type() == DType::kBF16 &&
                                     matrix.stored.scalar() == Scalar::kF32
                               : !matrix.stored.quantized()) {
  if (matrix.stored.quantized())
    block_depth_ =
        RoundUp(block_depth_, matrix.stored.geometry().block_weights);
}

void RowProduct::Run(const ProductJob& job, Workspace& workspace,
                     const TileSink& sink) const {
  const int64_t rows = Begin(job, workspace).rows;
  Walk walk(*this, job);
  for (int64_t panel = job.first_panel; panel < job.end_panel; ++panel) {
    const TileSums sums = {workspace.sums, job.inputs.first, rows, panel};
    std::fill_n(sums.values, rows * kPanel, 0.0F);
    if (rows <= kTileRows) sink.Expect(sums);
    for (bool goes_on = true; goes_on;) {
      RowDots dots = {.rows = rows,
                      .inputs = workspace.input_rows,
                      .first = walk.first(),
                      .count = walk.count(),
                      .outputs = walk.lines(),
                      .sums = workspace.sum_rows,
                      .column = walk.column()};
      Fetch(walk, workspace, dots);
      goes_on = walk.Advance();
      dots.next_weights =
          walk.ended() || !in_place_
              ? dots.weights
              : walk.first_line() + matrix_.BytesOf(walk.first(), 0).first;
      tiles_.multiply(dots);
    }

    for (int64_t half = 0; half < 2; ++half) {
      const int64_t real = outputs_.HalfOf(panel, half).count;
      for (int64_t r = 0; real % kDotOutputs != 0 && r < rows; ++r) {
        std::fill_n(sums.values + r * kPanel + half * kHalfPanel + real,
                    kHalfPanel - real, 0.0F);
      }
    }
    Forwarder forwarder(sink, sums.values, sums.first, panel);
    ForEachTileOfRows(rows, kTileRows, [&](int64_t first, int64_t count) {
      forwarder.Expect(first + count, std::min(count, rows - first - count));
      forwarder.Finish(first, count);
    });
  }
}

void RowProduct::Fetch(const Walk& walk, Workspace& workspace,
                       RowDots& dots) const {
  if (in_place_) {
    dots.weights = walk.first_line() + matrix_.BytesOf(dots.first, 0).first;
    dots.pitch = walk.pitch();
    dots.weight_type = matrix_.stored.scalar().value_or(Scalar::kF32);
    return;
  }
  const DType type = input().type();
  auto* const copy = reinterpret_cast<std::byte*>(workspace.block);
  dots.weights = copy;
  // An odd number of cache lines, so that the lines use other cache sets.
  dots.pitch = RoundUp(dots.count * SizeOf(type), 128) + 64;
  dots.weight_type = type == DType::kF32 ? Scalar::kF32 : Scalar::kBF16;
  for (int64_t i = 0; i < dots.outputs; ++i) {
    matrix_.Read(walk.first_line() + i * walk.pitch(), dots.first, dots.count,
                 type, copy + i * dots.pitch);
  }
}

}  // namespace moe

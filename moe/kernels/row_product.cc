#include "moe/kernels/row_product.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>

namespace moe {
namespace {

// With so many steps, a tile's weights stay in L1 while its inputs pass.
constexpr int64_t kDotSteps = 64;
// So many rows of inputs stay in L2 while a panel's weights pass.
constexpr int64_t kMostRowsInPass = 48;
// How many turns ahead the weights are prefetched.
constexpr int kLead = 2;

}  // namespace

// The order of the work. Each turn is kDotOutputs lines of one block, for the
// rows of one pass.
class RowProduct::Walk {
 public:
  Walk(const RowProduct& product, const ProductJob& job)
      : product_(product),
        job_(job),
        passes_(CeilDiv(job.inputs.count, kMostRowsInPass)),
        matrix_(job.matrix),
        panel_(job.first_panel),
        half_(product.outputs_.HalfOf(panel_, 0)) {}

  // Returns whether the panel goes on. After the job comes one panel of the
  // next job, if there is one.
  bool Advance() {
    const bool first_half = column_ < kHalfPanel;
    column_ += kDotOutputs;
    if (column_ - (first_half ? 0 : kHalfPanel) < half_.count) return true;
    if (first_half && EnterHalf(1)) return true;
    const bool goes_on = NextPass();
    if (!goes_on) NextPanel();
    EnterHalf(0);
    return goes_on;
  }

  bool ended() const { return matrix_ == nullptr; }
  int64_t column() const { return column_; }
  int64_t first() const { return first_; }
  int64_t count() const {
    return std::min(product_.block_depth_,
                    product_.matrix_.line_length - first_);
  }
  int64_t RowsBefore(int64_t passes_on) const {
    return job_.inputs.count * (pass_ + passes_on) / passes_;
  }
  int64_t pitch() const { return half_.step * product_.matrix_.line_stride; }
  // Outputs past the end repeat the last line.
  const std::byte* Line(int64_t output) const {
    return matrix_ + half_.first * product_.matrix_.line_stride +
           std::min(column_ % kHalfPanel + output, half_.count - 1) * pitch();
  }

 private:
  bool EnterHalf(int64_t half) {
    column_ = half * kHalfPanel;
    half_ = product_.outputs_.HalfOf(panel_, half);
    return half_.count > 0;
  }

  bool NextPass() {
    if (++pass_ < passes_) return true;
    pass_ = 0;
    first_ += product_.block_depth_;
    if (first_ < product_.matrix_.line_length) return true;
    first_ = 0;
    return false;
  }

  void NextPanel() {
    if (in_next_job_) {
      matrix_ = nullptr;
    } else if (++panel_ == job_.end_panel) {
      in_next_job_ = true;
      matrix_ = job_.next_matrix;
      panel_ = job_.next_panel;
    }
  }

  const RowProduct& product_;
  const ProductJob& job_;
  int64_t passes_;
  const std::byte* matrix_;
  int64_t panel_;
  PlainOutputs::Half half_;
  int64_t first_ = 0;
  int64_t pass_ = 0;
  int64_t column_ = 0;
  bool in_next_job_ = false;
};

RowProduct::RowProduct(const PlainMatrix& matrix, const PlainOutputs& outputs,
                       const Tiles& tiles)
    : Product({tiles.type(), matrix.line_length},
              kPanel * matrix.BytesOf(0, matrix.line_length).count),
      matrix_(matrix),
      outputs_(outputs),
      tiles_(RowTiles::For(tiles.instruction())),
      block_depth_(kDotSteps * tiles_.step_weights) {
  if (matrix.stored.quantized())
    block_depth_ =
        RoundUp(block_depth_, matrix.stored.geometry().block_weights);
}

void RowProduct::Run(const ProductJob& job, Workspace& workspace,
                     const TileSink& sink) const {
  const int64_t rows = Begin(job, workspace).rows;
  Walk walk(*this, job);
  Walk ahead = walk;
  for (int i = 0; i < kLead; ++i) ahead.Advance();
  for (int64_t panel = job.first_panel; panel < job.end_panel; ++panel) {
    const TileSums sums = {workspace.sums, job.inputs.first, rows, panel};
    std::fill_n(sums.values, rows * kPanel, 0.0F);
    if (rows <= kTileRows) sink.Expect(sums);
    do {
      Prefetcher prefetcher;
      const int64_t first_row = walk.RowsBefore(0);
      RowDots dots = {.rows = walk.RowsBefore(1) - first_row,
                      .inputs = workspace.input_rows + first_row,
                      .first = walk.first(),
                      .count = walk.count(),
                      .sums = workspace.sum_rows + first_row,
                      .column = walk.column(),
                      .prefetcher = &prefetcher};
      if (!ahead.ended()) {
        const auto bytes = matrix_.BytesOf(ahead.first(), ahead.count());
        prefetcher = {ahead.Line(0) + bytes.first, bytes.count, ahead.pitch()};
        dots.prefetch_bytes = kDotOutputs * bytes.count;
        ahead.Advance();
      }
      Fetch(walk, workspace, dots);
      tiles_.multiply(dots);
    } while (walk.Advance());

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
  const DType type = input().type();
  const Scalar native = type == DType::kF32 ? Scalar::kF32 : Scalar::kBF16;
  const auto stored = matrix_.stored.scalar();
  // One tile widens its weights in registers. More share one copy.
  const bool in_place = stored && !matrix_.rounded &&
                        (stored == native || dots.rows <= tiles_.tile_rows);
  dots.weight_type = in_place ? *stored : native;
  for (int output = 0; output < kDotOutputs; ++output) {
    if (in_place) {
      dots.weights[output] = walk.Line(output) + dots.first * SizeOf(*stored);
      continue;
    }
    // An odd number of cache lines apart, so that they use other cache sets.
    uint32_t* copy =
        workspace.block + output * (Kernel::kScratchWords / 8 + 16);
    matrix_.Read(walk.Line(output), dots.first, dots.count, type, copy);
    dots.weights[output] = copy;
  }
}

}  // namespace moe

#include "moe/kernels/turned_product.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "moe/simd/transpose.h"

namespace moe {

TurnedProduct::TurnedProduct(const Panels& panels, const Tiles& tiles,
                             int64_t rows)
    : Product({tiles.type(), rows}, rows * kPanel * SizeOf(tiles.type())),
      panels_(panels),
      tiles_(tiles),
      depth_(RoundUp(rows, input().values_per_word())) {}

// A block's weights lie in a few stored panels, a run of lines in each.
void TurnedProduct::Run(const ProductJob& job, Workspace& workspace,
                        const TileSink& sink) const {
  const auto* matrix = reinterpret_cast<const uint32_t*>(job.matrix);
  const int64_t per_word = input().values_per_word();
  const int64_t block_depth = kBlockSteps * per_word;
  BlockProduct product = Begin(job, workspace);
  product.weights = workspace.block;
  product.weight_stride = kPanel;
  for (int64_t panel = job.first_panel; panel < job.end_panel; ++panel) {
    Forwarder forwarder(sink, workspace.sums, job.inputs.first, panel);
    for (int64_t first = 0; first < depth_; first += block_depth) {
      const int64_t end = std::min(first + block_depth, depth_);
      uint32_t* out = workspace.block;
      for (int64_t row = first; row < end; row += kPanel) {
        out += kPanel * TurnSquare(matrix + row * panels_.row_words(),
                                   panel * kPanel, workspace, out);
      }
      Prefetcher prefetcher;
      product.prefetcher = &prefetcher;
      if (end < depth_) {
        PlanPrefetch(job.matrix, panel, end, block_depth, product);
      } else if (panel + 1 < job.end_panel) {
        PlanPrefetch(job.matrix, panel + 1, 0, block_depth, product);
      } else if (job.next_matrix != nullptr) {
        PlanPrefetch(job.next_matrix, job.next_panel, 0, block_depth, product);
      }
      product.word = first / per_word;
      product.steps = (end - first) / per_word;
      product.next_word = end == depth_ ? 0 : end / per_word;
      product.resume = first > 0;
      product.observer = end == depth_ ? &forwarder : nullptr;
      tiles_.Multiply(product);
    }
  }
}

void TurnedProduct::PlanPrefetch(const std::byte* matrix, int64_t panel,
                                 int64_t row, int64_t rows,
                                 BlockProduct& product) const {
  constexpr int64_t kLineBytes = kPanel * sizeof(uint32_t);
  const int64_t word = FirstWordFor(panel * kPanel);
  const int64_t run_bytes =
      (FirstWordFor((panel + 1) * kPanel) - word) * kLineBytes;
  const int64_t pitch = panels_.row_words() * kLineBytes;
  *product.prefetcher = {matrix + row / kPanel * pitch + word * kLineBytes,
                         run_bytes, pitch};
  product.prefetch_bytes =
      CeilDiv(std::min(rows, depth_ - row), kPanel) * run_bytes;
}

int64_t TurnedProduct::FirstWordFor(int64_t col) const {
  const BlockGeometry& geometry = panels_.geometry();
  const int64_t cols = panels_.padded_cols();
  const int64_t longest = geometry.block_weights;
  // A block that lies strip by strip is fetched whole, when it is first needed.
  if (panels_.kernel().line < kPanel) col = RoundUp(col, longest);
  if (col >= cols) return panels_.row_words();
  const int64_t within = col % longest;
  const int64_t header =
      within == 0
          ? 0
          : geometry.HeaderWords(std::min(longest, cols - col + within));
  return col / longest * geometry.Words(longest) + header +
         geometry.CodeWords(within);
}

void TurnedProduct::Expand(const uint32_t* stored_panel, int64_t first_col,
                           int64_t end_col, Tensor lines) const {
  const int64_t longest = panels_.geometry().block_weights;
  for (int64_t col = first_col; col < end_col;) {
    const int64_t block_col = col / longest * longest;
    const int64_t end = std::min(end_col, block_col + longest);
    panels_.kernel().expand(
        panels_.BlockAt(stored_panel + FirstWordFor(block_col) * kPanel,
                        std::min(longest, panels_.padded_cols() - block_col)),
        {col - block_col, end - block_col, lines});
    lines.data = lines.At(end - col);
    col = end;
  }
}

int64_t TurnedProduct::TurnSquare(const uint32_t* stored_panel,
                                  int64_t first_col, Workspace& workspace,
                                  uint32_t* out) const {
  const int64_t cols = std::min(kPanel, panels_.padded_cols() - first_col);
  if (panels_.kernel().expand != nullptr) {
    const int64_t steps = kPanel / input().values_per_word();
    Expand(stored_panel, first_col, first_col + cols,
           {workspace.turned, tiles_.type(), kPanel, kPanel, kPanel});
    std::fill_n(workspace.turned + cols * steps, (kPanel - cols) * steps, 0);
    TransposeWords(workspace.turned, steps, kPanel, steps, out, kPanel);
    return steps;
  }
  const bool f32 = panels_.format().scalar() == Scalar::kF32;
  const uint32_t* run =
      stored_panel + (f32 ? first_col : first_col / 2) * kPanel;
  if (f32 && cols == kPanel) {
    TransposeWords(run, kPanel, kPanel, kPanel, out, kPanel);
    return kPanel;
  }
  TransposeWords(run, kPanel, f32 ? cols : cols / 2, kPanel, workspace.turned,
                 f32 ? kPanel : kPanel / 2);
  const ConstTensor rows(workspace.turned, f32 ? DType::kF32 : DType::kBF16,
                         kPanel, cols, kPanel);
  return RowsToPanels({rows, nullptr, 0, kPanel}, 0, 1, tiles_.type(), out, 0);
}

}  // namespace moe

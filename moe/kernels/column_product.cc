#include "moe/kernels/column_product.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>

namespace moe {
namespace {

// One panel takes only two or four cache lines from each line of weights, which
// memory serves slowly. So panels go together, as far as their sums have room.
constexpr int64_t kMostPanelsTogether = 16;

class GateSorter final : public TileSink {
 public:
  explicit GateSorter(const TileSink& next) : next_(next) {}

  void Expect(const TileSums& sums) const override { next_.Expect(sums); }

  void Take(const TileSums& sums) const override {
    for (int64_t r = 0; r < sums.count; ++r) {
      float* row = sums.values + r * kPanel;
      float mixed[kPanel];
      std::copy_n(row, kPanel, mixed);
      for (int64_t i = 0; i < kHalfPanel; ++i) {
        row[i] = mixed[2 * i];
        row[kHalfPanel + i] = mixed[2 * i + 1];
      }
    }
    next_.Take(sums);
  }

 private:
  const TileSink& next_;
};

}  // namespace

ColumnProduct::ColumnProduct(const PlainMatrix& matrix,
                             const PlainOutputs& outputs, const Tiles& tiles)
    : Product({tiles.type(), matrix.lines},
              matrix.lines * kPanel * SizeOf(tiles.type())),
      matrix_(matrix),
      outputs_(outputs.interleaved ? PlainOutputs{{matrix.line_length, false}}
                                   : outputs),
      interleaved_(outputs.interleaved),
      tiles_(tiles) {}

int64_t ColumnProduct::panels_in_run() const { return kMostPanelsTogether; }

void ColumnProduct::Run(const ProductJob& job, Workspace& workspace,
                        const TileSink& sink) const {
  const int64_t rows = job.inputs.count;
  const int64_t together = std::min(
      {Workspace::kSumRows / rows, job.end_panel - job.first_panel,
       rows <= 2 * kTileRows ? kMostPanelsTogether : kMostPanelsTogether / 2});
  const BlockProduct product = Begin(job, workspace, together);
  // With few rows, what is being prefetched would not fit in the caches.
  const int64_t block_lines =
      (rows <= 2 * kTileRows ? kBlockSteps / 4 : kBlockSteps) *
      input().values_per_word();
  const auto patch_at = [&](const std::byte* matrix, int64_t panel,
                            int64_t end_panel, int64_t line) {
    return Patch{matrix, panel, std::min(together, end_panel - panel), line,
                 std::min(block_lines, matrix_.lines - line)};
  };
  const GateSorter sorter(sink);
  for (int64_t panel = job.first_panel; panel < job.end_panel;
       panel += together) {
    for (int64_t line = 0; line < matrix_.lines; line += block_lines) {
      Patch next =
          patch_at(job.next_matrix, job.next_panel, outputs_.order.panels(), 0);
      if (line + block_lines < matrix_.lines) {
        next = patch_at(job.matrix, panel, job.end_panel, line + block_lines);
      } else if (panel + together < job.end_panel) {
        next = patch_at(job.matrix, panel + together, job.end_panel, 0);
      }
      RunPatch(patch_at(job.matrix, panel, job.end_panel, line), next, product,
               job.inputs.first, workspace, interleaved_ ? sorter : sink);
    }
  }
}

void ColumnProduct::RunPatch(const Patch& patch, const Patch& next,
                             BlockProduct product, int64_t first_row,
                             Workspace& workspace, const TileSink& sink) const {
  // Gates and ups lie apart. With one panel, there is time enough for the ups.
  const int64_t parts = outputs_.order.gated() && patch.panels > 1 ? 2 : 1;
  const int64_t span = outputs_.order.gated() ? kHalfPanel : kPanel;
  Prefetcher prefetchers[2];
  int64_t part_bytes = 0;
  for (int64_t part = 0; next.matrix != nullptr && part < parts; ++part) {
    const auto bytes = matrix_.BytesOf(
        outputs_.HalfOf(next.first_panel, part).first, next.panels * span);
    prefetchers[part] = {
        next.matrix + next.first_line * matrix_.line_stride + bytes.first,
        bytes.count, matrix_.line_stride};
    part_bytes = next.lines * bytes.count;
  }

  const bool last = patch.first_line + patch.lines == matrix_.lines;
  product.weights = workspace.block;
  product.weight_stride = kPanel;
  product.word = patch.first_line / input().values_per_word();
  product.resume = patch.first_line > 0;
  product.prefetch_bytes = CeilDiv(part_bytes, patch.panels / parts);
  for (int64_t i = 0; i < patch.panels; ++i, product.sums += product.rows) {
    Forwarder forwarder(sink, product.sums[0], first_row,
                        patch.first_panel + i);
    product.steps = Load(patch, patch.first_panel + i, workspace);
    product.next_word = product.word;
    product.prefetcher = &prefetchers[i % parts];
    product.observer = last ? &forwarder : nullptr;
    tiles_.Multiply(product);
  }
}

int64_t ColumnProduct::Load(const Patch& patch, int64_t panel,
                            Workspace& workspace) const {
  const DType type = tiles_.type();
  const std::byte* start =
      patch.matrix + patch.first_line * matrix_.line_stride;
  const auto scalar = matrix_.stored.scalar();
  if (scalar && scalar != Scalar::kF16 && !matrix_.rounded &&
      !outputs_.order.gated()) {
    const ConstTensor lines(
        start, scalar == Scalar::kF32 ? DType::kF32 : DType::kBF16, patch.lines,
        matrix_.line_length, matrix_.line_stride / SizeOf(*scalar));
    return RowsToPanels({lines, nullptr, 0, patch.lines}, panel * kPanel, 1,
                        type, workspace.block, 0);
  }
  const Tensor square(workspace.turned, type, kPanel, kPanel, kPanel);
  int64_t steps = 0;
  for (int64_t first = 0; first < patch.lines; first += kPanel) {
    const int64_t lines = std::min(kPanel, patch.lines - first);
    if (panel == outputs_.order.panels() - 1)
      std::memset(square.data, 0, lines * kPanel * SizeOf(type));
    outputs_.order.ForEachRun(
        panel, [&](int64_t column, int64_t output, int64_t count) {
          for (int64_t i = 0; i < lines; ++i) {
            matrix_.Read(start + (first + i) * matrix_.line_stride, output,
                         count, type, square.At(i, column));
          }
        });
    steps += RowsToPanels({square, nullptr, 0, lines}, 0, 1, type,
                          workspace.block + steps * kPanel, 0);
  }
  return steps;
}

}  // namespace moe

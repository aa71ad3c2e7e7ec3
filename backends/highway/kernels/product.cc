#include "backends/highway/kernels/product.h"

#include <algorithm>
#include <cstdint>

namespace moe {

namespace {

constexpr int64_t kLineBytes =
    kPanel * sizeof(uint32_t);  // One word of each row.
constexpr int64_t kEndless = int64_t{1} << 40;

// 4 KiB: what arrives from memory during one miss, with some to spare.
constexpr int64_t kStreamingLead = 16;

// Decoding a block takes about as long as multiplying this many rows by it.
constexpr int64_t kDecodeCostInRows = 3;

class SinkAdapter final : public TileObserver {
 public:
  SinkAdapter(const TileSink& sink, float* sums, int64_t first_row,
              int64_t panel)
      : sink_(sink), sums_(sums), first_row_(first_row), panel_(panel) {}

  void Expect(int64_t first, int64_t count) override {
    sink_.Expect(Sums(first, count));
  }
  void Finish(int64_t first, int64_t count) override {
    sink_.Take(Sums(first, count));
  }

 private:
  TileSums Sums(int64_t first, int64_t count) const {
    return {sums_ + first * kPanel, first_row_ + first, count, panel_};
  }

  const TileSink& sink_;
  float* sums_;
  int64_t first_row_;
  int64_t panel_;
};

int64_t Ticks(const BlockProduct& block) {
  return CeilDiv(block.rows, kTileRows) *
         std::max<int64_t>(block.steps / kStepsPerTick, 1);
}

}  // namespace

void MultiplyStrips(const TileKernels& kernels, Arithmetic arithmetic,
                    BlockProduct block) {
  TileObserver* const observer = block.observer;
  for (int64_t left = kPanel / kernels.strip_width; left > 0; --left) {
    block.observer = left == 1 ? observer : nullptr;
    kernels.Multiply(arithmetic, block);
    block.weights += kernels.strip_width;
    block.column += kernels.strip_width;
  }
}

Product::Product(const TileKernels& kernels, const Format& format,
                 int64_t depth, int64_t cols, bool transposed)
    : kernels_(kernels),
      format_(format),
      geometry_(format.geometry()),
      decoder_(Decoder::ForThisCpu(format.type)),
      input_(kernels, format, depth),
      transposed_(transposed),
      depth_(RoundUp(depth, geometry_.granule)),

      row_words_(format.RowWords(cols)) {}

Product Product::Forward(const TileKernels& kernels, const Format& format,
                         int64_t cols) {
  return {kernels, format, cols, cols, /*transposed=*/false};
}

Product Product::Transposed(const TileKernels& kernels, const Format& format,
                            int64_t rows, int64_t cols) {
  return {kernels, format, rows, cols, /*transposed=*/true};
}

void Product::Run(const ProductJob& job, Workspace& workspace,
                  const TileSink& sink) const {
  const int64_t rows = job.inputs.count;
  for (int64_t r = 0; r < rows + kSpareRows; ++r) {
    workspace.input_rows[r] =
        static_cast<const uint32_t*>(job.inputs.At(std::min(r, rows - 1), 0));
  }
  for (int64_t r = 0; r < rows; ++r)
    workspace.sum_rows[r] = workspace.sums + r * kPanel;
  BlockProduct block{.rows = rows,
                     .inputs = workspace.input_rows,
                     .has_high_digits = input_.has_high_digits(),
                     .sums = workspace.sum_rows};
  const int64_t block_depth = BlockDepth(rows);
  const int64_t blocks = CeilDiv(depth_, block_depth);
  const BlockShape whole = ShapeOf(std::min(block_depth, depth_));
  const BlockShape last = ShapeOf(depth_ - (blocks - 1) * block_depth);
  // With one tile the weights are read as they arrive. With more, the first
  // tile needs the whole block at once.
  const bool streams = rows <= kTileRows && decoder_.store == nullptr &&
                       kernels_.strip_width == kPanel;
  const int64_t lead =
      std::min(streams ? kStreamingLead : whole.words, row_words_) * kPanel;

  for (int64_t panel = job.first_panel; panel < job.end_panel; ++panel) {
    SinkAdapter adapter(sink, workspace.sums, job.inputs.first, panel);
    for (int64_t index = 0; index < blocks; ++index) {
      const bool is_last = index == blocks - 1;
      const BlockShape& shape = is_last ? last : whole;
      block.word = index * whole.steps;
      block.steps = shape.steps;
      block.next_word = is_last ? 0 : block.word + block.steps;
      block.input_block = input_.BlockWord(index);
      block.accumulate = index > 0 && format_.quantized();
      block.resume = index > 0 && !format_.quantized();
      block.observer = is_last ? &adapter : nullptr;
      if (transposed_) {
        RunTransposedBlock(job, panel, index * block_depth, block, workspace);
      } else {
        const uint32_t* start =
            job.matrix + (panel * row_words_ + index * whole.words) * kPanel;
        RunStoredBlock(start, shape, PrefetchFrom(job, start + lead), block,
                       workspace);
      }
    }
  }
}

int64_t Product::BlockDepth(int64_t rows) const {
  if (format_.quantized()) return geometry_.block_weights;
  // With a few tiles, the next block arrives while this one is being reread,
  // and L1 must hold both.
  const bool halved = !transposed_ && rows > kTileRows && rows <= 4 * kTileRows;
  return (halved ? kBlockSteps / 2 : kBlockSteps) * input_.values_per_word();
}

Product::BlockShape Product::ShapeOf(int64_t weights) const {
  return {weights / input_.values_per_word(), geometry_.Words(weights),
          weights / geometry_.weights_per_word};
}

void Product::RunStoredBlock(const uint32_t* start, const BlockShape& shape,
                             Prefetcher prefetcher, BlockProduct block,
                             Workspace& workspace) const {
  TileObserver* const observer = block.observer;
  const uint32_t* codes = start + (shape.words - shape.code_words) * kPanel;
  const int64_t strip_bytes = shape.words * kernels_.strip_width * 4;
  block.prefetcher = &prefetcher;
  for (; block.column < kPanel; block.column += kernels_.strip_width) {
    const float* stored_scales =
        geometry_.has_scale
            ? reinterpret_cast<const float*>(start) + block.column
            : nullptr;
    block.column_scales =
        format_.type == Format::Type::kMxfp4 ? workspace.scales : stored_scales;
    block.observer =
        block.column + kernels_.strip_width == kPanel ? observer : nullptr;
    if (decoder_.store != nullptr) {
      DecodeAndMultiply(
          {.side = start + (geometry_.has_scale ? kPanel : 0) + block.column,
           .codes = codes + block.column,
           .code_words = shape.code_words,
           .scales = workspace.scales},
          block, strip_bytes, workspace);
    } else {
      block.weights = codes + block.column;
      block.weight_stride = kPanel;
      prefetcher.Pace(strip_bytes, Ticks(block));
      kernels_.Multiply(input_.arithmetic(), block);
    }
  }
}

Prefetcher Product::PrefetchFrom(const ProductJob& job,
                                 const uint32_t* start) const {
  const uint32_t* end = job.matrix + job.end_panel * row_words_ * kPanel;
  if (job.next_matrix == nullptr)
    return start < end ? Prefetcher(start, kEndless, kEndless) : Prefetcher();
  const uint32_t* next = job.next_matrix + job.next_panel * row_words_ * kPanel;
  if (start >= end) return {next + (start - end), kEndless, kEndless};
  return {start, (end - start) * 4, (next - start) * 4};
}

void Product::DecodeAndMultiply(DecodeJob decode, BlockProduct block,
                                int64_t prefetch_bytes,
                                Workspace& workspace) const {
  TileObserver* const observer = block.observer;
  const bool fused = block.rows <= decoder_.most_fused_rows;
  if (fused && observer != nullptr) observer->Expect(0, block.rows);
  block.weights = workspace.block;
  block.weight_stride = kernels_.strip_width;
  for (bool more = true; more;
       ++decode.pass, block.accumulate = true, prefetch_bytes = 0) {
    if (fused) {
      block.prefetcher->Pace(
          prefetch_bytes,
          decode.code_words * CeilDiv(block.rows, kFusedTileRows));
      more = decoder_.multiply(decode, block);
      continue;
    }
    const int64_t while_decoding =
        prefetch_bytes * kDecodeCostInRows / (kDecodeCostInRows + block.rows);
    block.prefetcher->Pace(while_decoding, decode.code_words);
    more = decoder_.store(decode, *block.prefetcher, workspace.block);
    block.prefetcher->Pace(prefetch_bytes - while_decoding, Ticks(block));
    block.observer = more ? nullptr : observer;
    kernels_.Multiply(input_.arithmetic(), block);
  }
  if (fused && observer != nullptr) observer->Finish(0, block.rows);
}

// The block's weights lie in a few stored panels, a run of lines in each.
void Product::RunTransposedBlock(const ProductJob& job, int64_t panel,
                                 int64_t first, BlockProduct block,
                                 Workspace& workspace) const {
  const int64_t block_depth = BlockDepth(block.rows);
  const int64_t run_words = kPanel / geometry_.weights_per_word;
  const auto run_at = [&](const uint32_t* matrix, int64_t output_panel,
                          int64_t row) {
    return matrix +
           (row / kPanel * row_words_ + output_panel * run_words) * kPanel;
  };
  const int64_t words = std::min(run_words, row_words_ - panel * run_words);
  const int64_t end = std::min(first + block_depth, depth_);
  uint32_t* out = workspace.block;
  for (int64_t row = first; row < end; row += kPanel) {
    const uint32_t* run = run_at(job.matrix, panel, row);
    if (format_.type == Format::Type::kF32 && words == kPanel) {
      TransposeWords(run, kPanel, words, kPanel, out, kPanel);
      out += kPanel * kPanel;
      continue;
    }
    TransposeWords(run, kPanel, words, kPanel, workspace.turned, run_words);
    const ConstTensor rows(
        workspace.turned,
        format_.type == Format::Type::kF32 ? DType::kF32 : DType::kBF16, kPanel,
        words * geometry_.weights_per_word, kPanel);
    out += kPanel * RowsToPanels({rows, nullptr, 0, kPanel}, 0, 1,
                                 input_.arithmetic(), out, 0);
  }

  const uint32_t* next = nullptr;
  if (end < depth_) {
    next = run_at(job.matrix, panel, end);
  } else if (panel + 1 < job.end_panel) {
    next = run_at(job.matrix, panel + 1, 0);
  } else if (job.next_matrix != nullptr) {
    next = run_at(job.next_matrix, job.next_panel, 0);
  }
  Prefetcher prefetcher;
  if (next != nullptr)
    prefetcher =
        Prefetcher(next, run_words * kLineBytes, row_words_ * kLineBytes);
  const int64_t next_runs = CeilDiv(
      std::min(block_depth, end < depth_ ? depth_ - end : depth_), kPanel);
  prefetcher.Pace(next_runs * run_words * kLineBytes,
                  Ticks(block) * kPanel / kernels_.strip_width);

  block.weights = workspace.block;
  block.weight_stride = kPanel;
  block.prefetcher = &prefetcher;
  MultiplyStrips(kernels_, input_.arithmetic(), block);
}

}  // namespace moe

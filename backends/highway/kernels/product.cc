#include "backends/highway/kernels/product.h"

#include <algorithm>
#include <cstdint>

#include "moe/simd/transpose.h"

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

Format TransposedFormat(const Format& stored) {
  return {stored.type == Format::Type::kF32 || stored.type == Format::Type::kF16
              ? Format::Type::kF32
              : Format::Type::kBF16};
}

Product::Product(const TileKernels& kernels, const Format& stored,
                 int64_t depth, int64_t cols, bool transposed)
    : kernels_(kernels),
      stored_(stored),
      format_(transposed ? TransposedFormat(stored) : stored),
      geometry_(stored.geometry()),
      decoder_(Decoder::ForThisCpu(stored.type)),
      input_(kernels, format_, depth),
      transposed_(transposed),
      depth_(RoundUp(depth, format_.geometry().granule)),
      cols_(RoundUp(cols, geometry_.granule)),
      row_words_(stored.RowWords(cols)) {}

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

DecodeJob Product::DecodeJobAt(const uint32_t* strip, const BlockShape& shape,
                               Workspace& workspace) const {
  return {.side = strip + (geometry_.has_scale ? kPanel : 0),
          .codes = strip + (shape.words - shape.code_words) * kPanel,
          .code_words = shape.code_words,
          .scales = workspace.scales};
}

const float* Product::ScalesAt(const uint32_t* strip,
                               const Workspace& workspace) const {
  if (stored_.type == Format::Type::kMxfp4) return workspace.scales;
  return geometry_.has_scale ? reinterpret_cast<const float*>(strip) : nullptr;
}

void Product::RunStoredBlock(const uint32_t* start, const BlockShape& shape,
                             Prefetcher prefetcher, BlockProduct block,
                             Workspace& workspace) const {
  TileObserver* const observer = block.observer;
  const int64_t strip_bytes = shape.words * kernels_.strip_width * 4;
  block.prefetcher = &prefetcher;
  for (; block.column < kPanel; block.column += kernels_.strip_width) {
    const DecodeJob decode =
        DecodeJobAt(start + block.column, shape, workspace);
    block.column_scales = ScalesAt(start + block.column, workspace);
    block.observer =
        block.column + kernels_.strip_width == kPanel ? observer : nullptr;
    if (decoder_.store != nullptr) {
      DecodeAndMultiply(decode, block, strip_bytes, workspace);
    } else {
      block.weights = decode.codes;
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

int64_t Product::FirstWordFor(int64_t col) const {
  if (col >= cols_) return row_words_;
  const int64_t longest = geometry_.block_weights;
  const int64_t within = col % longest;
  const int64_t header =
      within == 0
          ? 0
          : geometry_.HeaderWords(std::min(longest, cols_ - col + within));
  return col / longest * geometry_.Words(longest) + header +
         within / geometry_.weights_per_word;
}

void Product::Expand(const uint32_t* stored_panel, int64_t first_col,
                     int64_t end_col, Workspace& workspace) const {
  const int64_t longest = geometry_.block_weights;
  const Tensor lines(workspace.turned, input_.type(), kPanel, kPanel, kPanel);
  for (int64_t col = first_col; col < end_col;) {
    const int64_t block_col = col / longest * longest;
    const BlockShape shape = ShapeOf(std::min(longest, cols_ - block_col));
    const uint32_t* start = stored_panel + FirstWordFor(block_col) * kPanel;
    const int64_t end = std::min(end_col, block_col + longest);
    for (int64_t strip = 0; strip < kPanel; strip += kernels_.strip_width) {
      decoder_.expand(DecodeJobAt(start + strip, shape, workspace),
                      {.scales = ScalesAt(start + strip, workspace),
                       .first = col - block_col,
                       .end = end - block_col,
                       .lines = lines.At(col - first_col, strip)});
    }
    col = end;
  }
}

int64_t Product::TurnSquare(const uint32_t* stored_panel, int64_t first_col,
                            Workspace& workspace, uint32_t* out) const {
  const int64_t cols = std::min(kPanel, cols_ - first_col);
  if (stored_.type != format_.type) {
    const int64_t steps = kPanel / input_.values_per_word();
    Expand(stored_panel, first_col, first_col + cols, workspace);
    std::fill_n(workspace.turned + cols * steps, (kPanel - cols) * steps, 0);
    TransposeWords(workspace.turned, steps, kPanel, steps, out, kPanel);
    return steps;
  }
  const bool f32 = format_.type == Format::Type::kF32;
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
  return RowsToPanels({rows, nullptr, 0, kPanel}, 0, 1, input_.arithmetic(),
                      out, 0);
}

// The block's weights lie in a few stored panels, a run of lines in each.
void Product::RunTransposedBlock(const ProductJob& job, int64_t panel,
                                 int64_t first, BlockProduct block,
                                 Workspace& workspace) const {
  const int64_t block_depth = BlockDepth(block.rows);
  const int64_t end = std::min(first + block_depth, depth_);
  uint32_t* out = workspace.block;
  for (int64_t row = first; row < end; row += kPanel) {
    out += kPanel * TurnSquare(job.matrix + row * row_words_, panel * kPanel,
                               workspace, out);
  }

  const uint32_t* next_matrix = job.matrix;
  const int64_t next_row = end < depth_ ? end : 0;
  if (next_row == 0 && ++panel == job.end_panel) {
    next_matrix = job.next_matrix;
    panel = job.next_panel;
  }
  Prefetcher prefetcher;
  if (next_matrix != nullptr) {
    const int64_t word = FirstWordFor(panel * kPanel);
    const int64_t run_bytes =
        (FirstWordFor((panel + 1) * kPanel) - word) * kLineBytes;
    prefetcher = Prefetcher(next_matrix + next_row * row_words_ + word * kPanel,
                            run_bytes, row_words_ * kLineBytes);
    prefetcher.Pace(
        CeilDiv(std::min(block_depth, depth_ - next_row), kPanel) * run_bytes,
        Ticks(block) * kPanel / kernels_.strip_width);
  }

  block.weights = workspace.block;
  block.weight_stride = kPanel;
  block.prefetcher = &prefetcher;
  MultiplyStrips(kernels_, input_.arithmetic(), block);
}

}  // namespace moe

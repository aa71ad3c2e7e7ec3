#include "backends/highway/kernels/product.h"

#include <algorithm>
#include <cstdint>

namespace moe {
namespace {

constexpr int64_t kLineBytes =
    kPanel * sizeof(uint32_t);  // One word of each row.
constexpr int64_t kEndless = int64_t{1} << 40;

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
      decoder_(DecoderFor(format.type)),
      input_(kernels, format, depth),
      transposed_(transposed),
      depth_(RoundUp(depth, geometry_.granule)),
      block_depth_(format.quantized() ? geometry_.block_weights
                                      : kBlockSteps * input_.values_per_word()),
      cols_(cols),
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
  for (int64_t r = 0; r < rows + kTileRows; ++r) {
    workspace.input_rows[r] =
        static_cast<const uint32_t*>(job.inputs.At(std::min(r, rows - 1), 0));
  }
  for (int64_t r = 0; r < rows; ++r)
    workspace.sum_rows[r] = workspace.sums + r * kPanel;
  BlockProduct block{.rows = rows,
                     .inputs = workspace.input_rows,
                     .has_high_digits = input_.has_high_digits(),
                     .sums = workspace.sum_rows};
  for (int64_t panel = job.first_panel; panel < job.end_panel; ++panel) {
    SinkAdapter adapter(sink, workspace.sums, job.inputs.first, panel);
    for (int64_t first = 0; first < depth_; first += block_depth_) {
      const bool last = first + block_depth_ >= depth_;
      block.word = first / input_.values_per_word();
      block.steps =
          std::min(block_depth_, depth_ - first) / input_.values_per_word();
      block.next_word = last ? 0 : block.word + block.steps;
      block.accumulate = first > 0;
      if (transposed_) {
        RunTransposedBlock(job, panel, first, block, last ? &adapter : nullptr,
                           workspace);
      } else {
        RunStoredBlock(job, panel, first, block, last ? &adapter : nullptr,
                       workspace);
      }
    }
  }
}

void Product::RunStoredBlock(const ProductJob& job, int64_t panel,
                             int64_t first, BlockProduct block,
                             TileObserver* observer,
                             Workspace& workspace) const {
  const int64_t weights = std::min(block_depth_, depth_ - first);
  const int64_t index = first / block_depth_;
  const int64_t block_words = geometry_.Words(block_depth_);
  const uint32_t* start =
      job.matrix + (panel * row_words_ + index * block_words) * kPanel;
  const uint32_t* codes = start + geometry_.HeaderWords(weights) * kPanel;

  // Stays one whole block ahead, and moves on to the next job's first panel.
  const int64_t bytes = geometry_.Words(weights) * kLineBytes;
  const uint32_t* ahead = start + std::min(block_words, row_words_) * kPanel;
  const uint32_t* end = job.matrix + job.end_panel * row_words_ * kPanel;
  Prefetcher prefetcher;
  if (job.next_matrix != nullptr) {
    const uint32_t* next =
        job.next_matrix + job.first_panel * row_words_ * kPanel;
    prefetcher = ahead >= end
                     ? Prefetcher(next + (ahead - end), kEndless, kEndless)
                     : Prefetcher(ahead, (end - ahead) * 4, (next - ahead) * 4);
  } else if (ahead < end) {
    prefetcher = Prefetcher(ahead, kEndless, kEndless);
  }
  const int64_t strip_bytes = bytes * kernels_.strip_width / kPanel;
  const int64_t decode_bytes =
      decoder_ == nullptr
          ? 0
          : strip_bytes * kDecodeCostInRows / (kDecodeCostInRows + block.rows);

  block.prefetcher = &prefetcher;
  block.input_block = input_.BlockWord(index);
  block.weight_stride = decoder_ == nullptr ? kPanel : kernels_.strip_width;
  const bool accumulate = block.accumulate;
  for (int64_t column = 0; column < kPanel; column += kernels_.strip_width) {
    block.column = column;
    block.weights = decoder_ == nullptr ? codes + column : workspace.block;
    if (geometry_.has_scale) {
      block.column_scales = reinterpret_cast<const float*>(start) + column;
    } else if (input_.integer()) {
      block.column_scales = workspace.scales;
    }
    DecodeJob decode{
        .side = start + (geometry_.has_scale ? kPanel : 0) + column,
        .codes = codes + column,
        .code_words = weights / geometry_.weights_per_word,
        .scales = workspace.scales,
        .out = workspace.block,
        .prefetcher = &prefetcher};
    for (bool more = true; more; ++decode.pass) {
      const bool again = decode.pass > 0;
      more = false;
      if (decoder_ != nullptr) {
        prefetcher.Pace(again ? 0 : decode_bytes, decode.code_words);
        more = decoder_(decode);
      }
      prefetcher.Pace(again ? 0 : strip_bytes - decode_bytes, Ticks(block));
      block.accumulate = accumulate || again;
      block.observer =
          !more && column + kernels_.strip_width == kPanel ? observer : nullptr;
      kernels_.Multiply(input_.arithmetic(), block);
    }
  }
}

// The block's weights lie in a few stored panels, a run of lines in each.
void Product::RunTransposedBlock(const ProductJob& job, int64_t panel,
                                 int64_t first, BlockProduct block,
                                 TileObserver* observer,
                                 Workspace& workspace) const {
  const int64_t run_words = kPanel / geometry_.weights_per_word;
  const auto run_at = [&](const uint32_t* matrix, int64_t output_panel,
                          int64_t row) {
    return matrix +
           (row / kPanel * row_words_ + output_panel * run_words) * kPanel;
  };
  const int64_t words = std::min(run_words, row_words_ - panel * run_words);
  const int64_t end = std::min(first + block_depth_, depth_);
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
    next = run_at(job.next_matrix, job.first_panel, 0);
  }
  Prefetcher prefetcher;
  if (next != nullptr)
    prefetcher =
        Prefetcher(next, run_words * kLineBytes, row_words_ * kLineBytes);
  const int64_t next_runs = CeilDiv(
      std::min(block_depth_, end < depth_ ? depth_ - end : depth_), kPanel);
  prefetcher.Pace(next_runs * run_words * kLineBytes,
                  Ticks(block) * kPanel / kernels_.strip_width);

  block.weights = workspace.block;
  block.weight_stride = kPanel;
  block.prefetcher = &prefetcher;
  block.observer = observer;
  MultiplyStrips(kernels_, input_.arithmetic(), block);
}

}  // namespace moe

#include "moe/kernels/panel_product.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>

namespace moe {
namespace {

constexpr int64_t kEndless = int64_t{1} << 40;

int64_t BytesOf(const StoredBlock& block) { return block.words * kPanel * 4; }

}  // namespace

PanelProduct::PanelProduct(const Panels& panels)
    : Product({panels.kernel().instruction, panels.kernel().quantizer,
               panels.format(), panels.cols()},
              panels.panel_words() * 4),
      panels_(panels) {}

void PanelProduct::Run(const ProductJob& job, Workspace& workspace,
                       const TileSink& sink) const {
  const Kernel& kernel = panels_.kernel();
  const bool quantized = panels_.format().quantized();
  BlockProduct product = Begin(job, workspace);
  const int64_t depth = panels_.padded_cols();
  const int64_t block_depth = std::min(BlockDepth(product.rows), depth);
  const int64_t blocks = CeilDiv(depth, block_depth);
  const int64_t last_depth = depth - (blocks - 1) * block_depth;
  const StoredBlock whole = panels_.BlockAt(nullptr, block_depth);
  const StoredBlock last = panels_.BlockAt(nullptr, last_depth);
  const int64_t whole_steps = block_depth / input().values_per_word();
  const int64_t last_steps = last_depth / input().values_per_word();
  const int64_t first_notes = input().NotesWord(0);
  // With one tile the weights are read as they arrive. With more, the first
  // tile needs the whole block at once.
  const int64_t lead =
      std::min(product.rows <= kernel.most_streamed_rows ? kernel.streaming_lead
                                                         : BytesOf(whole),
               panel_bytes());

  const std::byte* start = job.matrix + job.first_panel * panel_bytes();
  for (int64_t panel = job.first_panel; panel < job.end_panel; ++panel) {
    Forwarder forwarder(sink, workspace.sums, job.inputs.first, panel);
    for (int64_t index = 0; index < blocks; ++index) {
      const bool is_last = index == blocks - 1;
      StoredBlock block = is_last ? last : whole;
      block.start = reinterpret_cast<const uint32_t*>(start);
      Prefetcher prefetcher = PrefetchFrom(job, start + lead);
      product.word = index * whole_steps;
      product.steps = is_last ? last_steps : whole_steps;
      product.next_word = is_last ? 0 : product.word + product.steps;
      product.notes = first_notes + index * kernel.quantizer.notes_words;
      product.accumulate = index > 0 && quantized;
      product.resume = index > 0 && !quantized;
      product.prefetcher = &prefetcher;
      product.prefetch_bytes = BytesOf(block);
      product.observer = is_last ? &forwarder : nullptr;
      kernel.multiply(block, product, workspace.block);
      start += BytesOf(block);
    }
  }
}

int64_t PanelProduct::BlockDepth(int64_t rows) const {
  if (panels_.format().quantized()) return panels_.geometry().block_weights;
  // With a few tiles, the next block arrives while this one is being reread,
  // and L1 must hold both.
  const bool halved =
      rows > panels_.kernel().most_streamed_rows && rows <= 4 * kTileRows;
  return (halved ? kBlockSteps / 2 : kBlockSteps) * input().values_per_word();
}

Prefetcher PanelProduct::PrefetchFrom(const ProductJob& job,
                                      const std::byte* start) const {
  const std::byte* end = job.matrix + job.end_panel * panel_bytes();
  if (job.next_matrix == nullptr)
    return start < end ? Prefetcher(start, kEndless, kEndless) : Prefetcher();
  const std::byte* next = job.next_matrix + job.next_panel * panel_bytes();
  if (start >= end) return {next + (start - end), kEndless, kEndless};
  return {start, end - start, next - start};
}

}  // namespace moe

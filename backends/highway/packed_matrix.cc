#include "backends/highway/packed_matrix.h"

#include <algorithm>
#include <cstdint>
#include <span>
#include <utility>

#include "backends/highway/kernels/panel.h"
#include "moe/simd/transpose.h"

namespace moe {

static_assert(kPanel <= Parameter::kMostRowsAtOnce);

PanelOrder::PanelOrder(const ParameterSpec& spec)
    : parts_(spec.gated ? 2 : 1),
      part_rows_(spec.rows() / parts_),
      span_(kPanel / parts_) {}

PanelOrder::Place PanelOrder::Locate(int64_t row) const {
  const int64_t within = row % part_rows_;
  return {within / span_, row / part_rows_ * span_ + within % span_,
          std::min(span_ - within % span_, part_rows_ - within)};
}

PackedMatrix::PackedMatrix(ParameterSpec spec)
    : Parameter(std::move(spec)),
      order_(this->spec()),
      row_words_(this->spec().row_words()) {}

uint32_t* PackedMatrix::Panel(int64_t group, int64_t panel) const {
  return words_.As<uint32_t>() +
         (group * order_.panels() + panel) * row_words_ * kPanel;
}

absl::Status PackedMatrix::Store(Context& context, EncodedRows source) {
  const int64_t panels = spec().groups() * order_.panels();
  if (words_.bytes() == 0) words_ = Buffer(panels * row_words_ * kPanel * 4);
  // Threads that fault in the same huge page wait for each other, or both clear
  // one.
  constexpr int64_t kTaskBytes = 8 << 20;
  const int64_t tasks =
      std::min(panels, RoundUp(CeilDiv(words_.bytes(), kTaskBytes),
                               int64_t{4} * context.workers()));
  const PerWorker<uint32_t> staging(context, kPanel * row_words_);
  return context.TryTasks(tasks, [&](int64_t task, int worker) {
    const std::span<uint32_t> rows = staging[worker];
    absl::Status status;
    for (int64_t i = panels * task / tasks;
         status.ok() && i < panels * (task + 1) / tasks; ++i) {
      const int64_t group = i / order_.panels();
      const int64_t panel = i % order_.panels();
      // Zero words stand for zero weights in every format.
      if (panel == order_.panels() - 1 && spec().rows() % kPanel != 0)
        std::ranges::fill(rows, 0);
      order_.ForEachRun(panel,
                        [&](int64_t column, int64_t first, int64_t count) {
                          if (status.ok())
                            status = source({group, first, count},
                                            &rows[column * row_words_], worker);
                        });
      TransposeWords(rows.data(), row_words_, kPanel, row_words_,
                     Panel(group, panel), kPanel);
    }
    return status;
  });
}

void PackedMatrix::ReadEncoded(RowRange range, uint32_t* words) const {
  for (int64_t done = 0; done < range.count;) {
    const PanelOrder::Place place = order_.Locate(range.first + done);
    const int64_t count = std::min(place.run, range.count - done);
    TransposeWords(Panel(range.group, place.panel) + place.column, kPanel,
                   row_words_, count, words + done * row_words_, row_words_);
    done += count;
  }
}

}  // namespace moe

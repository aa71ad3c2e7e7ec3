#include "backends/highway/cpu_matrix.h"

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "moe/base/status.h"

namespace moe {

static_assert(kPanel == Parameter::kMostRowsAtOnce);

CpuMatrix::CpuMatrix(ParameterSpec given)
    : Parameter(std::move(given)),
      order_(spec().rows(), spec().gated),
      float_tiles_(FloatTilesFor(spec().format)) {
  // Most of a panel would be padding.
  if (spec().adapter && spec().rows() <= kHalfPanel) return;
  if (const std::optional<Kernel> kernel = Kernel::For(spec().format)) {
    const Panels panels(*kernel, spec().format, spec().cols());
    packed_.emplace(Packed{
        panels, PanelProduct(panels), {panels, float_tiles_, order_.width()}});
  }
}

const Product& CpuMatrix::forward() const {
  if (!plain_) return packed_.value().forward;
  if (plain_->transposed) return plain_->across_lines;
  return plain_->along_lines;
}

const Product& CpuMatrix::backward() const {
  if (!plain_) return packed_.value().backward;
  if (plain_->transposed) return plain_->along_lines;
  return plain_->across_lines;
}

int64_t CpuMatrix::GroupBytes() const {
  const int64_t rows = packed_ ? order_.panels() * kPanel : spec().rows();
  return rows * spec().row_words() * 4;
}

absl::Status CpuMatrix::Store(Context& context, EncodedRows source) {
  // The source may read the old rows, which stay until the end if they are not
  // this matrix's own.
  Storage fresh;
  if (!storage_.owned())
    fresh = Storage::Allocate(spec().groups(), GroupBytes());
  const Storage& to = fresh.owned() ? fresh : storage_;
  const auto groups =
      context.scratch().Allocate<PagedGroups::Wanted>(spec().groups());
  for (int64_t group = 0; group < spec().groups(); ++group)
    groups[group] = {group, to.MutableGroup(group)};
  const absl::Status status = Fill(context, source, groups);
  if (fresh.owned()) UseFilled(std::move(fresh));
  return status;
}

absl::Status CpuMatrix::AdoptPaged(PagedRows&& rows) {
  const auto load = [this](Context& context,
                           std::span<const PagedGroups::Wanted> groups) {
    const RowReader read = open_paged_();
    std::vector<Arena> scratch(context.workers());
    const Arena::Scope scope(context.scratch());
    return Fill(
        context,
        [&](RowRange range, uint32_t* words, int worker) {
          const Arena::Scope inner(scratch[worker]);
          return read(range, words, scratch[worker]);
        },
        groups);
  };
  MOE_ASSIGN_OR_RETURN(std::unique_ptr<Pager> pager,
                       rows.cache->Add({spec().groups(), GroupBytes(), load,
                                        std::move(rows.read_ahead)}));
  open_paged_ = std::move(rows.open);
  UseFilled(Storage::Page(std::move(pager)));
  return absl::OkStatus();
}

void CpuMatrix::UseFilled(Storage storage) {
  if (!packed_) return UsePlain(std::move(storage), std::nullopt);
  plain_.reset();
  storage_ = std::move(storage);
}

absl::Status CpuMatrix::Fill(
    Context& context, EncodedRows source,
    std::span<const PagedGroups::Wanted> groups) const {
  if (packed_) return Pack(context, source, groups);
  const int64_t ranges = spec().ranges() / spec().groups();
  return context.TryTasks(
      std::ssize(groups) * ranges, [&](int64_t task, int worker) {
        const auto [group, memory] = groups[task / ranges];
        const RowRange range = spec().Range(group * ranges + task % ranges);
        return source(range,
                      reinterpret_cast<uint32_t*>(memory) +
                          range.first * spec().row_words(),
                      worker);
      });
}

absl::Status CpuMatrix::Pack(
    Context& context, EncodedRows source,
    std::span<const PagedGroups::Wanted> groups) const {
  const Panels& layout = packed_.value().panels;
  const int64_t panels = std::ssize(groups) * order_.panels();
  // Threads that fault in the same huge page wait for each other, or both clear
  // one.
  constexpr int64_t kTaskBytes = 8 << 20;
  const int64_t tasks = std::min(
      panels, RoundUp(CeilDiv(panels * layout.panel_words() * 4, kTaskBytes),
                      int64_t{4} * context.workers()));
  const PerWorker<uint32_t> staging(context, layout.panel_words());
  return context.TryTasks(tasks, [&](int64_t task, int worker) {
    const std::span<uint32_t> rows = staging[worker];
    absl::Status status;
    for (int64_t i = panels * task / tasks;
         status.ok() && i < panels * (task + 1) / tasks; ++i) {
      const auto [group, memory] = groups[i / order_.panels()];
      const int64_t panel = i % order_.panels();
      // Zero words stand for zero weights in every format that has a kernel.
      if (panel == order_.panels() - 1 && spec().rows() % kPanel != 0)
        std::ranges::fill(rows, 0);
      order_.ForEachRun(
          panel, [&](int64_t column, int64_t first, int64_t count) {
            if (!status.ok()) return;
            status = source({group, first, count},
                            &rows[column * layout.row_words()], worker);
          });
      layout.Pack(rows.data(), reinterpret_cast<uint32_t*>(memory) +
                                   panel * layout.panel_words());
    }
    return status;
  });
}

absl::Status CpuMatrix::Adopt(Context& context, const ArrayView& values) {
  const std::optional<Scalar> type = spec().format.scalar();
  // The products can widen values as they go, and round them to bf16.
  const bool converts = type && (type != Scalar::kF16 || type == values.type);
  if (!converts || (values.col_stride != 1 && values.row_stride != 1) ||
      (values.interleaved && !spec().gated)) {
    return Parameter::Adopt(context, values);
  }
  UsePlain(
      Storage::Borrow(values.data, values.group_stride * SizeOf(values.type)),
      values);
  return absl::OkStatus();
}

absl::Status CpuMatrix::AdoptRows(Context& /*context*/, Storage rows) {
  UsePlain(std::move(rows), std::nullopt);
  return absl::OkStatus();
}

void CpuMatrix::UsePlain(Storage storage,
                         const std::optional<ArrayView>& floats) {
  PlainMatrix matrix = {.stored = spec().format,
                        .lines = spec().rows(),
                        .line_length = spec().cols(),
                        .line_stride = spec().row_words() * 4};
  const bool transposed = floats && floats->col_stride != 1;
  if (floats) {
    matrix.stored = Format::Of(floats->type);
    matrix.rounded = spec().format.scalar() == Scalar::kBF16 &&
                     floats->type != Scalar::kBF16;
    matrix.line_stride = SizeOf(floats->type) *
                         (transposed ? floats->col_stride : floats->row_stride);
  }
  if (transposed) std::swap(matrix.lines, matrix.line_length);
  const PlainOutputs outputs = {order_, floats && floats->interleaved};
  const PlainOutputs inputs = {{spec().cols(), false}};
  plain_.emplace(Plain{floats,
                       outputs,
                       transposed,
                       {matrix, transposed ? inputs : outputs, float_tiles_},
                       {matrix, transposed ? outputs : inputs, float_tiles_}});
  storage_ = std::move(storage);
}

void CpuMatrix::ReadEncoded(RowRange range, uint32_t* words) const {
  if (storage_.pager() != nullptr) {
    Arena scratch;
    const absl::Status status = open_paged_()(range, words, scratch);
    if (!status.ok()) throw DeviceFailure(status);
    return;
  }
  const auto* group =
      reinterpret_cast<const uint32_t*>(storage_.Group(range.group));
  const int64_t row_words = spec().row_words();
  if (plain_ && plain_->floats) {
    std::vector<float> values(range.count * spec().cols());
    plain_->floats->ReadRows(range.group, range.first, range.count,
                             spec().rows(), spec().cols(), values.data());
    return spec().format.EncodeRows(values, spec().cols(), words);
  }
  if (plain_) {
    // A source that reads its own range passes this very memory.
    std::memmove(words, group + range.first * row_words,
                 range.count * row_words * sizeof *words);
    return;
  }
  const Panels& layout = packed_.value().panels;
  for (int64_t done = 0; done < range.count;) {
    const PanelOrder::Place place = order_.Locate(range.first + done);
    const int64_t count = std::min(place.run, range.count - done);
    layout.Unpack(group + place.panel * layout.panel_words(), place.column,
                  count, words + done * row_words);
    done += count;
  }
}

}  // namespace moe

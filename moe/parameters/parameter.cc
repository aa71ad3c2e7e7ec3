#include "moe/parameters/parameter.h"

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <span>
#include <utility>
#include <vector>

#include "moe/base/status.h"
#include "moe/simd/rows.h"

namespace moe {
namespace {

// Of the gates, of the ups, or of a plain matrix.
struct Part {
  explicit Part(const ParameterSpec& spec)
      : count(spec.gated ? 2 : 1),
        rows(spec.rows() / count),
        range_rows(Parameter::kMostRowsAtOnce / count),
        ranges(CeilDiv(rows, range_rows)) {}

  int64_t count;
  int64_t rows;
  int64_t range_rows;
  int64_t ranges;
};

absl::Status CheckCanEncode(const ParameterSpec& spec) {
  if (spec.format.can_encode()) return absl::OkStatus();
  return Invalid(spec.name, ": nothing can be rounded to the format \"",
                 spec.format.name(), "\", which only holds stored weights");
}

}  // namespace

int64_t ParameterSpec::ranges() const {
  const Part part(*this);
  return groups() * part.count * part.ranges;
}

RowRange ParameterSpec::Range(int64_t index) const {
  const Part part(*this);
  const int64_t parts_before = index / part.ranges;
  const int64_t first = index % part.ranges * part.range_rows;
  return {parts_before / part.count,
          parts_before % part.count * part.rows + first,
          std::min(part.range_rows, part.rows - first)};
}

absl::Status Parameter::WriteEncoded(Context& context, EncodedRows source) {
  CountWrite();
  return CatchFailures([&] {
    const Arena::Scope scope(context.scratch());
    return Store(context, source);
  });
}

absl::Status Parameter::WriteFloats(Context& context, FloatRows source) {
  MOE_RETURN_IF_ERROR(CheckCanEncode(spec_));
  CountWrite();
  return CatchFailures([&] { return StoreFloats(context, source); });
}

absl::Status Parameter::StoreFloats(Context& context, FloatRows source) {
  const Arena::Scope scope(context.scratch());
  if (spec_.format.scalar() == Scalar::kF32) {
    return Store(context, [&](RowRange range, uint32_t* words, int worker) {
      return source(range, reinterpret_cast<float*>(words), worker);
    });
  }
  const int64_t cols = spec_.cols();
  const PerWorker<float> staging(context, kMostRowsAtOnce * cols);
  return Store(context, [&](RowRange range, uint32_t* words, int worker) {
    MOE_RETURN_IF_ERROR(source(range, staging[worker].data(), worker));
    spec_.format.EncodeRows(staging[worker].first(range.count * cols), cols,
                            words);
    return absl::OkStatus();
  });
}

absl::Status Parameter::Borrow(Context& context, const ArrayView& values) {
  MOE_RETURN_IF_ERROR(CheckCanEncode(spec_));
  const int64_t outputs = spec_.shape.size() < 3 ? spec_.cols() : spec_.rows();
  if (values.data == nullptr) return Invalid(spec_.name, " was lent no memory");
  if (values.interleaved && outputs % 2 != 0) {
    return Invalid(spec_.name, " has ", outputs,
                   " outputs, which cannot be pairs of a gate and an up");
  }
  has_values_ = false;
  MOE_RETURN_IF_ERROR(CatchFailures([&] { return Adopt(context, values); }));
  has_values_ = true;
  return absl::OkStatus();
}

absl::Status Parameter::Adopt(Context& context, const ArrayView& values) {
  const int64_t cols = spec_.cols();
  return StoreFloats(context, [&](RowRange range, float* rows, int /*worker*/) {
    if (!values.interleaved || spec_.shape.size() == 3) {
      values.ReadRows(range.group, range.first, range.count, spec_.rows(), cols,
                      rows);
      return absl::OkStatus();
    }
    // A row of biases is its gates and then its ups, each at every other place.
    for (int64_t i = 0; i < range.count; ++i) {
      const ArrayView halves = {.data = values.At(0, range.first + i, 0),
                                .type = values.type,
                                .row_stride = values.col_stride,
                                .col_stride = 2 * values.col_stride};
      halves.ReadRows(0, 0, 2, 2, cols / 2, rows + i * cols);
    }
    return absl::OkStatus();
  });
}

absl::Status Parameter::ViewRows(Context& context, Storage rows) {
  if (!rows.HasWordsFor(spec_.groups())) {
    return Invalid(spec_.name, " needs ", spec_.groups(),
                   " addresses that are multiples of 4");
  }
  CountWrite();
  return CatchFailures([&] { return AdoptRows(context, std::move(rows)); });
}

absl::Status Parameter::AdoptRows(Context& context, Storage rows) {
  const Arena::Scope scope(context.scratch());
  const int64_t row_bytes = spec_.row_words() * 4;
  return Store(context, [&](RowRange range, uint32_t* words, int /*worker*/) {
    std::memcpy(words, rows.Group(range.group) + range.first * row_bytes,
                range.count * row_bytes);
    return absl::OkStatus();
  });
}

absl::Status Parameter::Page(PagedRows rows) {
  MOE_RETURN_IF_ERROR(
      CatchFailures([&] { return AdoptPaged(std::move(rows)); }));
  CountWrite();
  return absl::OkStatus();
}

absl::Status Parameter::AdoptPaged(PagedRows&& /*rows*/) {
  return absl::UnimplementedError(absl::StrCat(
      spec_.name, " cannot be paged: that needs the backend \"highway\""));
}

absl::Status Parameter::Assign(Context& context,
                               std::span<const float> values) {
  if (std::cmp_not_equal(values.size(), spec_.size())) {
    return Invalid(spec_.name, " holds ", spec_.size(), " values, but got ",
                   values.size());
  }
  return WriteFloats(context, [&](RowRange range, float* rows, int /*worker*/) {
    std::copy_n(
        &values[(range.group * spec_.rows() + range.first) * spec_.cols()],
        range.count * spec_.cols(), rows);
    return absl::OkStatus();
  });
}

absl::Status Parameter::Initialize(Context& context, RandomKey key) {
  key = key.Split(spec_.name);
  const size_t cols = spec_.cols();
  return WriteFloats(context, [&](RowRange range, float* rows, int /*worker*/) {
    for (int64_t i = 0; i < range.count; ++i) {
      const RowRange row = spec_.InWhole({range.group, range.first + i, 1});
      FillRandom(key.Split(row.group).Split(row.first), spec_.initial_mean,
                 spec_.initial_deviation, {rows + i * cols, cols});
    }
    return absl::OkStatus();
  });
}

void Parameter::ReadFloats(RowRange range, float* values) const {
  const size_t cols = spec_.cols();
  const int64_t row_words = spec_.row_words();
  std::vector<uint32_t> words(std::min(range.count, kMostRowsAtOnce) *
                              row_words);
  for (int64_t done = 0; done < range.count; done += kMostRowsAtOnce) {
    const int64_t count = std::min(range.count - done, kMostRowsAtOnce);
    ReadEncoded({range.group, range.first + done, count}, words.data());
    for (int64_t i = 0; i < count; ++i) {
      spec_.format.Decode(&words[i * row_words],
                          {values + (done + i) * cols, cols});
    }
  }
}

RowReader Parameter::OpenReader() const {
  return [this](RowRange range, uint32_t* words, Arena&) {
    ReadEncoded(range, words);
    return absl::OkStatus();
  };
}

std::vector<float> Parameter::ToFloats() const {
  std::vector<float> values(spec_.size());
  for (int64_t group = 0; group < spec_.groups(); ++group) {
    ReadFloats({group, 0, spec_.rows()},
               &values[group * spec_.rows() * spec_.cols()]);
  }
  return values;
}

}  // namespace moe

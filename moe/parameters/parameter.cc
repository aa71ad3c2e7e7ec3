#include "moe/parameters/parameter.h"

#include <algorithm>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "moe/base/status.h"
#include "moe/simd/rows.h"

namespace moe {

absl::Status Parameter::WriteEncoded(Context& context, EncodedRows source) {
  ++version_;
  return CatchFailures([&] {
    const Arena::Scope scope(context.scratch());
    return Store(context, source);
  });
}

absl::Status Parameter::WriteFloats(Context& context, FloatRows source) {
  if (spec_.format.type == Format::Type::kF32) {
    return WriteEncoded(
        context, [&](RowRange range, uint32_t* words, int worker) {
          return source(range, reinterpret_cast<float*>(words), worker);
        });
  }
  return CatchFailures([&] {
    const int64_t cols = spec_.cols();
    const int64_t row_words = spec_.row_words();
    const Arena::Scope scope(context.scratch());
    const PerWorker<float> staging(context, kMostRowsAtOnce * cols);
    return WriteEncoded(
        context, [&](RowRange range, uint32_t* words, int worker) {
          MOE_RETURN_IF_ERROR(source(range, staging[worker].data(), worker));
          for (int64_t i = 0; i < range.count; ++i) {
            spec_.format.Encode(staging[worker].subspan(i * cols, cols),
                                words + i * row_words);
          }
          return absl::OkStatus();
        });
  });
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

std::vector<float> Parameter::ToFloats() const {
  std::vector<float> values(spec_.size());
  for (int64_t group = 0; group < spec_.groups(); ++group) {
    ReadFloats({group, 0, spec_.rows()},
               &values[group * spec_.rows() * spec_.cols()]);
  }
  return values;
}

}  // namespace moe

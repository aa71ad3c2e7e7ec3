#include "moe/pretrained/sources.h"

#include <algorithm>
#include <cstdint>
#include <memory>
#include <numeric>
#include <optional>
#include <utility>
#include <vector>

#include "moe/base/status.h"

namespace moe::pretrained {
namespace {

// Stores `count` rows, of the pieces' own width, from row `first` of them all.
absl::Status ReadPieces(const Source& source, int64_t rows_each, Rows rows,
                        const Format& format, uint32_t* words, GridCache& cache,
                        Arena& scratch) {
  for (int64_t done = 0; done < rows.count;) {
    const Piece& piece = source[rows[done] / rows_each];
    const int64_t within = rows[done] % rows_each;
    const int64_t count = std::min(rows.count - done, rows_each - within);
    MOE_RETURN_IF_ERROR(piece.matrix.Read(
        {piece.first + within * piece.step, count, piece.step}, format,
        words + done * format.RowWords(piece.matrix.cols), cache, scratch));
    done += count;
  }
  return absl::OkStatus();
}

}  // namespace

Matrix PlainMatrix(StoredTensor tensor, int64_t rows, int64_t cols) {
  return {
      .rows = rows, .cols = cols, .elements = {std::move(tensor), rows, cols}};
}

absl::StatusOr<Matrix> FloatMatrix(StoredTensor tensor, int64_t rows,
                                   int64_t cols) {
  if (!IsFloat(tensor.type) || SizeOf(tensor.type) == 1) {
    return tensor.Error(absl::StrCat("is ", NameOf(tensor.type),
                                     ", but must be F32, BF16 or F16"));
  }
  return PlainMatrix(std::move(tensor), rows, cols);
}

Format ExactFormat(const std::vector<const Source*>& sources) {
  std::optional<Format> common;
  for (const Source* source : sources) {
    for (const Piece& piece : *source) {
      const Format format = piece.matrix.ExactFormat();
      if (!common) common = format;
      if (common->name() != format.name()) return {};
      common->scale_group = std::gcd(common->scale_group, format.scale_group);
    }
  }
  return common.value_or(Format());
}

StoredParameter Bind(const ParameterSpec& spec, Source source) {
  const int64_t piece_cols = source.front().matrix.cols;
  const int64_t rows_each = spec.size() / piece_cols / std::ssize(source);
  // A bias is f32, so each of its elements is a row of one word.
  const int64_t per_row = spec.cols() / piece_cols;
  const auto shared = std::make_shared<const Source>(std::move(source));
  const auto open = [=]() -> StoredParameter::Reader {
    return [=, cache = std::make_shared<GridCache>()](
               RowRange range, uint32_t* words, Arena& scratch) {
      const Rows rows{(range.group * spec.rows() + range.first) * per_row,
                      range.count * per_row};
      return ReadPieces(*shared, rows_each, rows, spec.format, words, *cache,
                        scratch);
    };
  };
  const auto read_ahead = [=](int64_t group) {
    const int64_t each = std::ssize(*shared) / spec.groups();
    for (int64_t i = group * each; i < (group + 1) * each; ++i)
      (*shared)[i].matrix.ReadAhead();
  };
  return {spec, open, read_ahead};
}

}  // namespace moe::pretrained

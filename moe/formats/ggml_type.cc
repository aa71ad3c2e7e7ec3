#include "moe/formats/ggml_type.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>
#include <vector>

namespace moe {
namespace {

std::vector<const GgmlType*>& Types() {
  static auto* const kTypes = new std::vector<const GgmlType*>;
  return *kTypes;
}

// Runs are short, so a call of memcpy for each would take most of the time.
void CopyRun(const std::byte* from, int count, std::byte* to) {
  int done = 0;
  for (; done + 16 <= count; done += 16)
    std::memcpy(to + done, from + done, 16);
  for (; done + 2 <= count; done += 2) std::memcpy(to + done, from + done, 2);
  if (done < count) to[done] = from[done];
}

// Calls open(first word, words before the codes) for each block of the format,
// and then move(ggml's byte, the format's byte, count) for each of its runs.
template <typename Open, typename Move>
void ForEachRun(const GgmlType& type, int64_t rows, int64_t cols,
                const Open& open, const Move& move) {
  const BlockGeometry geometry = type.geometry();
  const int64_t bytes = type.bytes();
  int64_t stored = 0;
  int64_t word = 0;
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t col = 0; col < cols; col += geometry.block_weights) {
      const int64_t weights = std::min(geometry.block_weights, cols - col);
      const int64_t blocks = weights / type.weights;
      const int64_t before_codes = geometry.HeaderWords(weights);
      const auto part = [&](ByteRun run, int64_t first_word) {
        for (int64_t i = 0; run.count > 0 && i < blocks; ++i) {
          move(stored + i * bytes + run.first, 4 * first_word + i * run.count,
               run.count);
        }
      };
      open(word, before_codes);
      part(type.header, word);
      part(type.side, word + geometry.header_words);
      part(type.codes, word + before_codes);
      stored += blocks * bytes;
      word += before_codes + geometry.CodeWords(weights);
    }
  }
}

}  // namespace

void RegisterGgmlType(const GgmlType& type) { Types().push_back(&type); }

const GgmlType* GgmlType::Find(int64_t id) {
  const auto found = std::ranges::find(Types(), id, &GgmlType::id);
  return found == Types().end() ? nullptr : *found;
}

void GgmlType::Import(const std::byte* from, int64_t rows, int64_t cols,
                      uint32_t* words) const {
  ForEachRun(
      *this, rows, cols,
      // Only these words can have bytes to spare.
      [&](int64_t word, int64_t count) {
        words[word] = words[word + count - 1] = 0;
      },
      [&](int64_t theirs, int64_t ours, int count) {
        CopyRun(from + theirs, count,
                reinterpret_cast<std::byte*>(words) + ours);
      });
}

void GgmlType::Export(const uint32_t* words, int64_t rows, int64_t cols,
                      std::byte* to) const {
  ForEachRun(
      *this, rows, cols, [](int64_t /*word*/, int64_t /*count*/) {},
      [&](int64_t theirs, int64_t ours, int count) {
        CopyRun(reinterpret_cast<const std::byte*>(words) + ours, count,
                to + theirs);
      });
}

std::optional<GgmlRows> GgmlRows::Of(int64_t id) {
  if (id == 0) return GgmlRows(Format::Of(Scalar::kF32), nullptr);
  if (id == 1) return GgmlRows(Format::Of(Scalar::kF16), nullptr);
  if (id == 30) return GgmlRows(Format::Of(Scalar::kBF16), nullptr);
  const GgmlType* type = GgmlType::Find(id);
  const std::optional<Format> format =
      type == nullptr ? std::nullopt : Format::FromName(type->format);
  if (!format) return std::nullopt;
  return GgmlRows(*format, type);
}

int64_t GgmlRows::Bytes(int64_t weights) const {
  return type_ == nullptr ? weights * format_.geometry().code_bits / 8
                          : weights / type_->weights * type_->bytes();
}

void GgmlRows::Import(const std::byte* from, int64_t rows, int64_t cols,
                      uint32_t* words) const {
  if (type_ != nullptr) return type_->Import(from, rows, cols, words);
  const int64_t row_words = format_.RowWords(cols);
  for (int64_t row = 0; row < rows; ++row, words += row_words) {
    words[row_words - 1] = 0;
    std::memcpy(words, from + row * Bytes(cols), Bytes(cols));
  }
}

void GgmlRows::Export(const uint32_t* words, int64_t rows, int64_t cols,
                      std::byte* to) const {
  if (type_ != nullptr) return type_->Export(words, rows, cols, to);
  for (int64_t row = 0; row < rows; ++row) {
    std::memcpy(to + row * Bytes(cols), words + row * format_.RowWords(cols),
                Bytes(cols));
  }
}

}  // namespace moe

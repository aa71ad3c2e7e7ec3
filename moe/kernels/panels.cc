#include "moe/kernels/panels.h"

#include <algorithm>
#include <cstdint>

#include "moe/simd/transpose.h"

namespace moe {

Panels::Panels(const Kernel& kernel, const Format& format, int64_t cols)
    : kernel_(kernel),
      format_(format),
      geometry_(format.geometry()),
      cols_(cols),
      row_words_(format.RowWords(cols)) {}

template <typename Body>
void Panels::ForEachPiece(const Body& body) const {
  if (kernel_.line == kPanel && kernel_.reorder == nullptr)
    return body(0, row_words_, 0);
  for (int64_t col = 0, word = 0; word < row_words_;
       col += geometry_.block_weights) {
    const int64_t weights =
        std::min(geometry_.block_weights, padded_cols() - col);
    body(word, geometry_.Words(weights), geometry_.CodeWords(weights));
    word += geometry_.Words(weights);
  }
}

void Panels::Pack(const uint32_t* rows, uint32_t* panel) const {
  const int64_t line = kernel_.line;
  ForEachPiece([&](int64_t word, int64_t words, int64_t code_words) {
    for (int64_t row = 0; row < kPanel; row += line) {
      uint32_t* strip = panel + word * kPanel + row * words;
      TransposeWords(rows + row * row_words_ + word, row_words_, line, words,
                     strip, line);
      if (kernel_.reorder != nullptr)
        kernel_.reorder(strip + (words - code_words) * line, code_words, false);
    }
  });
}

void Panels::Unpack(const uint32_t* panel, int64_t first, int64_t count,
                    uint32_t* rows) const {
  const int64_t line = kernel_.line;
  ForEachPiece([&](int64_t word, int64_t words, int64_t code_words) {
    for (int64_t row = first; row < first + count;) {
      const int64_t taken = std::min(line - row % line, first + count - row);
      const uint32_t* strip = panel + word * kPanel + row / line * line * words;
      uint32_t* to = rows + (row - first) * row_words_ + word;
      int64_t left = words;
      if (kernel_.reorder != nullptr) {
        alignas(64) uint32_t codes[kLongestBlock / 4 * kPanel];
        left -= code_words;
        std::copy_n(strip + left * line, code_words * line, codes);
        kernel_.reorder(codes, code_words, true);
        TransposeWords(codes + row % line, line, code_words, taken, to + left,
                       row_words_);
      }
      TransposeWords(strip + row % line, line, left, taken, to, row_words_);
      row += taken;
    }
  });
}

}  // namespace moe

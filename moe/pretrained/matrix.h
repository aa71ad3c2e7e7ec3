// A weight matrix as a checkpoint stores it: floats, or codes times scales.

#ifndef MOE_PRETRAINED_MATRIX_H_
#define MOE_PRETRAINED_MATRIX_H_

#include <cstdint>
#include <optional>
#include <span>

#include "absl/status/status.h"
#include "moe/base/arena.h"
#include "moe/formats/format.h"
#include "moe/pretrained/grid.h"

namespace moe::pretrained {

enum class Encoding : uint8_t {
  kFloats,
  kE4M3,
  kE2M1,
  // Unsigned. With no zero points or offsets, the middle code stands for zero.
  kIntegers,
  kWords,  // Of one of our formats.
};

// How codes lie in the elements.
enum class Packing : uint8_t {
  kInOrder,  // A row's, from the lowest bit on.
  kSignedBytes,
  // A word has a nibble for each of eight rows: the even ones, then the odd.
  kAwq,
};

// The weights that share a scale. Those at the edges may be partial.
struct Tile {
  int64_t rows;
  int64_t cols;
};

struct Matrix {
  // The smallest of our formats that holds these values exactly.
  Format ExactFormat() const;

  // Stores rows as words of `format`, which is ExactFormat(), perhaps with a
  // `scale_group` that divides its own, or is wider.
  absl::Status Read(Rows wanted, const Format& format, uint32_t* words,
                    GridCache& cache, Arena& scratch) const;

  // Starts to read it in the background.
  void ReadAhead() const;

  // Matrix `index` of a stack whose first this is.
  Matrix InStack(int64_t index) const;

  Encoding encoding = Encoding::kFloats;
  int64_t rows = 0;
  int64_t cols = 0;
  Grid elements;
  Format words_format;  // Only for kWords.

  // These are only for codes.
  int bits = 4;
  Packing packing = Packing::kInOrder;
  Grid scales;
  Tile tile = {1, 1};
  // For each scale, the code that stands for zero. A word has those of several
  // rows, in AWQ's order if the codes are.
  std::optional<Grid> zero_points;
  bool zero_points_lack_one =
      false;  // And wrap around, as in GPTQ's first form.
  // Or else, for each scale, what is added to its products.
  std::optional<Grid> offsets;
  // One f32 that multiplies all the scales, or divides them.
  std::optional<Grid> whole_scale;
  bool whole_scale_divides = false;
  // For each column, which of its row's scales it has. Unless the groups are
  // scattered, that must be the tile's.
  std::optional<Grid> groups;
  bool scattered = false;

  // Multiplies every value. A power of two.
  float factor = 1;
};

}  // namespace moe::pretrained

#endif  // MOE_PRETRAINED_MATRIX_H_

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
  kE2M1,  // Two to a byte, the first in the low nibble.
  kInt4,  // Likewise, plus 8.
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
  absl::Status Read(Rows rows, const Format& format, uint32_t* words,
                    GridCache& cache, Arena& scratch) const;

  Encoding encoding = Encoding::kFloats;
  int64_t rows = 0;
  int64_t cols = 0;
  Grid elements;
  // Only for codes.
  Grid scales;
  Tile tile = {1, 1};
  // For asymmetric kInt4: a nibble for each scale, 8 rows to a 32-bit word.
  std::optional<Grid> zero_points;
  // Multiplies every value. A power of two.
  float factor = 1;
};

}  // namespace moe::pretrained

#endif  // MOE_PRETRAINED_MATRIX_H_

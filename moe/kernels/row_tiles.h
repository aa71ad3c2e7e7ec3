// Dot products of input rows with plain rows of weights. Each lane sums
// its own share of a row, and the lanes are added at the end.

#ifndef MOE_KERNELS_ROW_TILES_H_
#define MOE_KERNELS_ROW_TILES_H_

#include <cstddef>
#include <cstdint>

#include "moe/kernels/instruction.h"
#include "moe/weights/array_view.h"

namespace moe {

// Their sums fill 128 bits.
inline constexpr int kDotOutputs = 4;

// sums[r][column + o] += the sum over i below `count` of
// inputs[r][first + i] * weights[o][i], for o below `outputs`. Up to three more
// sums may change.
struct RowDots {
  int64_t rows;
  const uint32_t* const* inputs;
  int64_t first;
  int64_t count;

  const std::byte* weights;
  int64_t pitch;  // Bytes from one output's weights to the next's.
  int64_t outputs;
  Scalar weight_type;  // With kBF16Dot, f32 is rounded, and f16 not allowed.
  const std::byte* next_weights;  // Those of the next call, to be prefetched.

  float* const* sums;
  int64_t column;
};

struct RowTiles {
  // For kF32 or kBF16Dot, on the SIMD target that is in use.
  static RowTiles For(Instruction instruction);

  void (*multiply)(const RowDots& dots);
  int64_t step_weights;  // Of each row, in one multiply-add.
};

}  // namespace moe

#endif  // MOE_KERNELS_ROW_TILES_H_

// Dot products of input rows with a few plain rows of weights. Each lane sums
// its own share of a row, and the lanes are added at the end.

#ifndef MOE_KERNELS_ROW_TILES_H_
#define MOE_KERNELS_ROW_TILES_H_

#include <cstdint>

#include "moe/kernels/instruction.h"
#include "moe/kernels/panel.h"
#include "moe/weights/array_view.h"

namespace moe {

// Their sums fill 128 bits.
inline constexpr int kDotOutputs = 4;

// sums[r][column + o] += the sum over i below `count` of
// inputs[r][first + i] * weights[o][i]
struct RowDots {
  int64_t rows;
  const uint32_t* const* inputs;
  int64_t first;
  int64_t count;

  const void* weights[kDotOutputs];
  Scalar weight_type;  // bf16 if the instruction is.

  float* const* sums;
  int64_t column;

  Prefetcher* prefetcher;
  int64_t prefetch_bytes;  // To be spread over these products.
};

struct RowTiles {
  // For kF32 or kBF16Dot, on the SIMD target that is in use.
  static RowTiles For(Instruction instruction);

  void (*multiply)(const RowDots& dots);
  int64_t tile_rows;
  int64_t step_weights;  // Of each row, in one multiply-add.
};

}  // namespace moe

#endif  // MOE_KERNELS_ROW_TILES_H_

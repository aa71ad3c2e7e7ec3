// The multiply kernels. One call takes a block of weights that fits in L1 and
// runs all the input rows over it, a tile of rows at a time.
//
// Each sum is formed in the same order whatever tile its row falls in, so a
// row's result does not depend on the other rows.

#ifndef MOE_KERNELS_TILES_H_
#define MOE_KERNELS_TILES_H_

#include <cstdint>

#include "moe/base/tensor.h"
#include "moe/kernels/panel.h"

namespace moe {

// Told when some rows' sums are about to be finished, and when they are.
class TileObserver {
 public:
  virtual void Expect(int64_t first, int64_t count) = 0;
  virtual void Finish(int64_t first, int64_t count) = 0;

 protected:
  ~TileObserver() = default;
};

// sums[r][column + c] (+)= scales * sum over s of inputs[r][word + s] .
// weights[s][c], for `columns` columns c.
struct BlockProduct {
  int64_t rows;
  // Followed by kSpareRows more pointers, which are only prefetched.
  const uint32_t* const* inputs;
  int64_t word;
  int64_t next_word;  // Where the first rows will be read next.
  // For integers: where each input row has its notes on the block, in words.
  int64_t notes;
  bool has_high_digits;

  const uint32_t* weights;
  int64_t weight_stride;  // Words from one step to the next.
  int64_t steps;
  // For kF32: each word of weights is two of bf16, and serves two steps.
  bool widens_bf16;
  const float* column_scales;  // May be null, for floats.

  float* const* sums;
  int64_t column;
  int64_t columns = kPanel;  // A whole panel, or one strip.
  bool accumulate;
  // For unscaled floats: carries on from the sums instead of adding to them, so
  // that the result does not depend on where the blocks end.
  bool resume;

  Prefetcher* prefetcher;
  int64_t prefetch_bytes;  // To be spread over this product.
  TileObserver* observer;  // May be null.
};

inline constexpr int64_t kSpareRows = 8;

// Calls body(first, count) for tiles of at most `most` rows, split evenly,
// since a tile of one or two rows is mostly latency.
template <typename Body>
void ForEachTileOfRows(int64_t rows, int64_t most, const Body& body) {
  if (rows <= most) return body(0, rows);
  const int64_t tiles = (rows + most - 1) / most;
  const int64_t least = rows / tiles;
  const int64_t longer_tiles = rows % tiles;
  for (int64_t tile = 0, first = 0; tile < tiles; ++tile) {
    const int64_t count = least + (tile < longer_tiles ? 1 : 0);
    body(first, count);
    first += count;
  }
}

// The tiles of one instruction, on the SIMD target that was in use.
class Tiles {
 public:
  // The fastest for values of this type. Without a bf16 instruction, f32.
  static Tiles For(DType type);

  Instruction instruction() const { return instruction_; }
  // The type that its inputs must have.
  DType type() const {
    return instruction_ == Instruction::kF32 ? DType::kF32 : DType::kBF16;
  }
  void Multiply(const BlockProduct& product) const {
    multiply_(instruction_, product);
  }

 private:
  Instruction instruction_ = Instruction::kF32;
  void (*multiply_)(Instruction, const BlockProduct&) = nullptr;
};

}  // namespace moe

#endif  // MOE_KERNELS_TILES_H_

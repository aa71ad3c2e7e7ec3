// Turning a row of activations into the words that a product multiplies.

#ifndef BACKENDS_HIGHWAY_KERNELS_INPUTS_H_
#define BACKENDS_HIGHWAY_KERNELS_INPUTS_H_

#include <cstdint>

#include "backends/highway/kernels/panel.h"
#include "backends/highway/kernels/tiles.h"
#include "moe/base/tensor.h"
#include "moe/formats/format.h"

namespace moe {

// A row is its values, padded like the weights, and then for integers an
// InputBlock for each of the weights' blocks.
class InputLayout {
 public:
  InputLayout(const TileKernels& kernels, const Format& weights, int64_t cols);

  Arithmetic arithmetic() const { return arithmetic_; }
  bool integer() const { return IsInteger(arithmetic_); }
  // The type of the values, or the type to keep them in before they are
  // quantised.
  DType type() const { return type_; }
  int64_t values_per_word() const { return values_per_word_; }
  // Weights that are not rotated meet the input's outliers as they are.
  bool has_high_digits() const {
    return arithmetic_ == Arithmetic::kInt8 && !rotated_;
  }

  int64_t BlockWord(int64_t block) const {
    return value_words_ + block * int64_t{sizeof(InputBlock) / 4};
  }
  int64_t row_words() const {
    return BlockWord(integer() ? CeilDiv(padded_, block_) : 0);
  }

  // Whether rows of this type already have the layout.
  bool Accepts(DType type) const {
    return !integer() && type == type_ && padded_ == cols_;
  }

  void PrepareRow(DType type, const void* row, uint32_t* words) const;

 private:
  Arithmetic arithmetic_;
  DType type_;
  int64_t values_per_word_;
  bool rotated_;
  int64_t cols_;
  int64_t padded_;
  int64_t value_words_;
  int64_t block_;
};

}  // namespace moe

#endif  // BACKENDS_HIGHWAY_KERNELS_INPUTS_H_

// Turning a row of activations into the words that a product multiplies.

#ifndef MOE_KERNELS_INPUTS_H_
#define MOE_KERNELS_INPUTS_H_

#include <cstdint>

#include "moe/base/tensor.h"
#include "moe/formats/format.h"
#include "moe/kernels/panel.h"

namespace moe {

// How an integer kernel wants one block of an input row.
struct Quantizer {
  bool operator==(const Quantizer&) const = default;

  // Stores a byte for each of `count` values, and notes for the kernel.
  // `values` is aligned, and is zero from `count` to a multiple of 64.
  void (*quantize)(const float* values, int64_t count, uint32_t* codes,
                   uint32_t* notes) = nullptr;
  int64_t notes_words = 0;
};

inline constexpr int64_t kInputBlockWords = sizeof(InputBlock) / 4;

// A row is its values, padded like the weights, and then for integers the notes
// on each of the weights' blocks.
class InputLayout {
 public:
  // Floats, with no padding but to a whole word.
  InputLayout(DType type, int64_t cols);
  InputLayout(Instruction instruction, const Quantizer& quantizer,
              const Format& weights, int64_t cols);

  bool operator==(const InputLayout&) const = default;

  bool integer() const { return quantizer_.quantize != nullptr; }
  // Of floats.
  DType type() const { return type_; }
  int64_t values_per_word() const { return integer() ? 4 : 4 / SizeOf(type_); }

  int64_t NotesWord(int64_t block) const {
    return padded_ / values_per_word() + block * quantizer_.notes_words;
  }
  int64_t row_words() const { return NotesWord(CeilDiv(padded_, block_)); }

  // Whether rows of this type already have the layout.
  bool Accepts(DType type) const {
    return !integer() && type == type_ && padded_ == cols_;
  }

  void PrepareRow(DType type, const void* row, uint32_t* words) const;

 private:
  DType type_;
  Quantizer quantizer_;
  bool rotated_ = false;
  int64_t cols_;
  int64_t padded_;
  int64_t block_ = kLongestBlock;
};

}  // namespace moe

#endif  // MOE_KERNELS_INPUTS_H_

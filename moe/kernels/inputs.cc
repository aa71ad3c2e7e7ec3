#include "moe/kernels/inputs.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#include "moe/simd/quantize.h"
#include "moe/simd/rows.h"

namespace moe {

InputLayout::InputLayout(DType type, int64_t cols)
    : type_(type), cols_(cols), padded_(RoundUp(cols, 4 / SizeOf(type))) {}

InputLayout::InputLayout(Instruction instruction, const Quantizer& quantizer,
                         const Format& weights, int64_t cols)
    : type_(instruction == Instruction::kBF16Dot ? DType::kBF16 : DType::kF32),
      quantizer_(quantizer),
      rotated_(weights.rotated()),
      cols_(cols),
      padded_(RoundUp(cols, weights.geometry().granule)),
      block_(integer() ? weights.geometry().block_weights : kLongestBlock) {}

void InputLayout::PrepareRow(DType type, const void* row,
                             uint32_t* words) const {
  if (!integer()) {
    ConvertRow(type, row, type_, words, cols_);
    std::memset(reinterpret_cast<std::byte*>(words) + cols_ * SizeOf(type_), 0,
                (padded_ - cols_) * SizeOf(type_));
    return;
  }
  for (int64_t first = 0; first < cols_; first += block_) {
    alignas(64) float values[kLongestBlock];
    const int64_t real = std::min(block_, cols_ - first);
    const int64_t count = std::min(block_, padded_ - first);
    ConvertRow(type, static_cast<const std::byte*>(row) + first * SizeOf(type),
               DType::kF32, values, real);
    std::fill(values + real, values + RoundUp(count, kShortestRotation), 0.0F);
    if (rotated_) Rotate(std::span(values, count));
    quantizer_.quantize(values, count, words + first / 4,
                        words + NotesWord(first / block_));
  }
}

}  // namespace moe

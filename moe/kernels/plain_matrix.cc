#include "moe/kernels/plain_matrix.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

#include "moe/simd/rows.h"

namespace moe {

PlainMatrix::Bytes PlainMatrix::BytesOf(int64_t first, int64_t count) const {
  if (const auto scalar = stored.scalar())
    return {first * SizeOf(*scalar), count * SizeOf(*scalar)};
  const int64_t block = stored.geometry().block_weights;
  const int64_t begin = stored.RowWords(first / block * block);
  const int64_t end =
      stored.RowWords(std::min(RoundUp(first + count, block), line_length));
  return {begin * 4, (end - begin) * 4};
}

void PlainMatrix::Read(const std::byte* line, int64_t first, int64_t count,
                       DType type, void* values) const {
  const auto scalar = stored.scalar();
  if (scalar && scalar != Scalar::kF16 && (!rounded || type == DType::kBF16)) {
    return ConvertRow(scalar == Scalar::kF32 ? DType::kF32 : DType::kBF16,
                      line + first * SizeOf(*scalar), type, values, count);
  }
  const int64_t block = stored.geometry().block_weights;
  const Tensor out(values, type, 1, count, count);
  for (int64_t done = 0; done < count;) {
    const int64_t at = first + done;
    const int64_t start = scalar ? at : at / block * block;
    const int64_t end =
        std::min(start + block, scalar ? first + count : line_length);
    const int64_t taken = std::min(end - at, count - done);
    alignas(64) float floats[kLongestBlock];
    stored.Decode(
        reinterpret_cast<const uint32_t*>(line + BytesOf(start, 0).first),
        std::span(floats, end - start));
    if (rounded) {
      alignas(64) BFloat16 narrow[kLongestBlock];
      ConvertRow(DType::kF32, floats, DType::kBF16, narrow, taken);
      ConvertRow(DType::kBF16, narrow, type, out.At(0, done), taken);
    } else {
      ConvertRow(DType::kF32, floats + (at - start), type, out.At(0, done),
                 taken);
    }
    done += taken;
  }
}

PlainOutputs::Half PlainOutputs::HalfOf(int64_t panel, int64_t half) const {
  if (!order.gated()) {
    const int64_t first = panel * kPanel + half * kHalfPanel;
    return {first, std::clamp<int64_t>(order.rows() - first, 0, kHalfPanel), 1};
  }
  const int64_t gates = order.rows() / 2;
  const int64_t count = std::min(kHalfPanel, gates - panel * kHalfPanel);
  if (interleaved) return {panel * kPanel + half, count, 2};
  return {half * gates + panel * kHalfPanel, count, 1};
}

}  // namespace moe

#include "moe/io/plain_rows.h"

#include <cstdint>
#include <cstring>
#include <optional>

#include "moe/base/status.h"

namespace moe {

ElementType ElementTypeFor(const Format& format) {
  const std::optional<Scalar> scalar = format.scalar();
  if (scalar == Scalar::kF32) return ElementType::kF32;
  if (scalar == Scalar::kBF16) return ElementType::kBF16;
  return scalar == Scalar::kF16 ? ElementType::kF16 : ElementType::kU32;
}

std::optional<Format> FormatFor(ElementType type) {
  for (const Scalar scalar : {Scalar::kF32, Scalar::kBF16, Scalar::kF16}) {
    if (ElementTypeFor(Format::Of(scalar)) == type) return Format::Of(scalar);
  }
  return std::nullopt;
}

absl::Status ReadRows(const StoredTensor& tensor, int64_t cols, int64_t first,
                      int64_t count, int64_t stride, void* to) {
  MOE_RETURN_IF_ERROR(tensor.Read(first * cols, count * cols, to));
  const int64_t bytes = cols * SizeOf(tensor.type);
  if (stride == bytes) return absl::OkStatus();
  // Spreads the rows out in place, the last one first.
  char* rows = static_cast<char*>(to);
  for (int64_t row = count - 1; row >= 0; --row) {
    std::memmove(rows + row * stride, rows + row * bytes, bytes);
    std::memset(rows + row * stride + bytes, 0, stride - bytes);
  }
  return absl::OkStatus();
}

}  // namespace moe

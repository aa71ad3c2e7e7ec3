#include "moe/io/plain_rows.h"

#include <cstdint>
#include <cstring>
#include <optional>

#include "moe/base/status.h"

namespace moe {

ElementType ElementTypeFor(const Format& format) {
  switch (format.type) {
    case Format::Type::kF32:
      return ElementType::kF32;
    case Format::Type::kBF16:
      return ElementType::kBF16;
    case Format::Type::kF16:
      return ElementType::kF16;
    default:
      return ElementType::kU32;
  }
}

std::optional<Format> FormatFor(ElementType type) {
  for (const Format::Type plain :
       {Format::Type::kF32, Format::Type::kBF16, Format::Type::kF16}) {
    if (ElementTypeFor({plain}) == type) return Format{plain};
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

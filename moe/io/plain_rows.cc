#include "moe/io/plain_rows.h"

#include <cstdint>
#include <cstring>
#include <optional>

#include "moe/base/status.h"
#include "moe/base/tensor.h"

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

absl::Status ReadPlainRows(const StoredTensor& tensor, int64_t cols,
                           int64_t first, int64_t count, uint32_t* words) {
  MOE_RETURN_IF_ERROR(tensor.Read(first * cols, count * cols, words));
  const int64_t bytes = cols * SizeOf(tensor.type);
  const int64_t padded = RoundUp(bytes, sizeof *words);
  if (padded == bytes) return absl::OkStatus();
  // Spreads the rows out in place, the last one first.
  char* rows = reinterpret_cast<char*>(words);
  for (int64_t row = count - 1; row >= 0; --row) {
    std::memmove(rows + row * padded, rows + row * bytes, bytes);
    std::memset(rows + row * padded + bytes, 0, padded - bytes);
  }
  return absl::OkStatus();
}

}  // namespace moe

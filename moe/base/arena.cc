#include "moe/base/arena.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <new>

namespace moe {

void* Arena::AllocateBytes(int64_t bytes) {
  const int64_t end = used_ + RoundUp(bytes, kCacheLine);
  void* memory = nullptr;
  if (end <= main_.bytes()) {
    memory = main_.As<std::byte>() + used_;
  } else {
    overflow_.push_back({used_, Buffer(bytes)});
    memory = overflow_.back().buffer.As<void>();
  }
  used_ = end;
  peak_ = std::max(peak_, end);
  return memory;
}

Tensor Arena::AllocateTensor(DType type, int64_t rows, int64_t cols) {
  // Rows that are a multiple of this apart share an eighth of the L1 sets.
  constexpr int64_t kAliasingStride = 512;
  int64_t row_bytes = cols * SizeOf(type);
  if (row_bytes > kCacheLine) row_bytes = RoundUp(row_bytes, kCacheLine);
  if (row_bytes % kAliasingStride == 0) row_bytes += kCacheLine;
  return {AllocateBytes(rows * row_bytes), type, rows, cols,
          row_bytes / SizeOf(type)};
}

void Arena::Rewind(int64_t mark) noexcept {
  used_ = mark;
  while (!overflow_.empty() && overflow_.back().offset >= mark) {
    overflow_.pop_back();
  }
  if (mark > 0 || peak_ <= main_.bytes()) return;
  main_ = Buffer();
  try {
    // Needs vary a little with the routing. Untouched pages cost nothing.
    main_ = Buffer(peak_ + peak_ / 8);
  } catch (const std::bad_alloc&) {
    peak_ = 0;  // The next job allocates as it goes, and reports any failure.
  }
}

}  // namespace moe

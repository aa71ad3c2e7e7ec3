#include "moe/base/arena.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <utility>

#include "moe/base/device.h"

namespace moe {

void* Arena::AllocateBytes(int64_t bytes) {
  const int64_t end =
      used_ +
      RoundUp(bytes, device_ == nullptr ? kCacheLine : Device::kAlignment);
  void* memory = nullptr;
  if (end <= main_.buffer.bytes()) {
    memory = main_.buffer.As<std::byte>() + used_;
    main_.captured = main_.captured || capturing_;
  } else {
    // If this throws, the arena must not grow for a job that did not fit.
    const int64_t peak = std::exchange(peak_, 0);
    overflow_.push_back({Buffer(bytes, device_), used_, capturing_});
    peak_ = peak;
    memory = overflow_.back().buffer.As<void>();
  }
  used_ = end;
  peak_ = std::max(peak_, end);
  return memory;
}

Tensor Arena::AllocateTensor(DType type, int64_t rows, int64_t cols) {
  if (device_ != nullptr) {
    constexpr int64_t kVector = 8;  // Elements that a device loads at once.
    const int64_t stride = RoundUp(cols, kVector);
    return {AllocateBytes(rows * stride * SizeOf(type)), type, rows, cols,
            stride};
  }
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
    Release(std::move(overflow_.back()));
    overflow_.pop_back();
  }
  if (mark > 0 || peak_ <= main_.buffer.bytes()) return;
  Release(std::exchange(main_, {}));
  try {
    // Needs vary a little with the routing. Untouched pages cost nothing.
    main_.buffer = Buffer(peak_ + peak_ / 8, device_);
  } catch (const std::exception&) {
    peak_ = 0;  // The next job allocates as it goes, and reports any failure.
  }
}

void Arena::Release(Block block) noexcept {
  // Freeing waits for the device, which would spoil a capture.
  if (block.captured || capturing_) retired_.push_back(std::move(block.buffer));
}

}  // namespace moe

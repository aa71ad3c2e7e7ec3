#include "moe/pretrained/grid.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <mutex>

#include "moe/base/status.h"
#include "moe/base/tensor.h"
#include "moe/io/plain_rows.h"
#include "moe/pretrained/transpose.h"

namespace moe::pretrained {

GridCache::Slot& GridCache::Acquire(const StoredTensor& tensor, int64_t first,
                                    int64_t count) {
  Slot* idle = nullptr;
  for (Slot& slot : slots_) {
    if (slot.tensor != tensor.name) continue;
    if (slot.first == first) return slot;
    if (slot.users == 0 && (idle == nullptr || slot.first < idle->first)) {
      idle = &slot;
    }
  }
  if (idle == nullptr) {
    idle = &slots_.emplace_back(
        Slot{tensor.name, Buffer(count * SizeOf(tensor.type))});
  }
  idle->first = first;
  idle->next_chunk = idle->chunks_done = 0;
  return *idle;
}

absl::Status GridCache::With(const StoredTensor& tensor, int64_t first,
                             int64_t count,
                             absl::FunctionRef<void(const std::byte*)> use) {
  constexpr int64_t kChunk = 1 << 17;
  const int64_t chunks = CeilDiv(count, kChunk);
  std::unique_lock lock(mutex_);
  Slot& slot = Acquire(tensor, first, count);
  ++slot.users;
  auto* const memory = slot.buffer.As<std::byte>();
  while (slot.next_chunk < chunks) {
    const int64_t begin = slot.next_chunk++ * kChunk;
    lock.unlock();
    const absl::Status status = CatchOutOfMemory([&] {
      return tensor.Read(first + begin, std::min(kChunk, count - begin),
                         memory + begin * SizeOf(tensor.type));
    });
    lock.lock();
    slot.status.Update(status);
    if (++slot.chunks_done == chunks) filled_.notify_all();
  }
  filled_.wait(lock, [&] { return slot.chunks_done == chunks; });
  if (slot.status.ok()) {
    lock.unlock();
    use(memory);
    lock.lock();
  }
  --slot.users;
  return slot.status;
}

absl::Status Grid::Read(Rows wanted, int64_t stride, void* to,
                        GridCache& cache) const {
  if (!transposed && wanted.step == 1) {
    return ReadRows(tensor, cols, index * rows + wanted.first, wanted.count,
                    stride, to);
  }
  auto* const out = static_cast<std::byte*>(to);
  for (int64_t i = 0; i < wanted.count; ++i) {
    std::memset(out + i * stride + row_bytes(), 0, stride - row_bytes());
  }
  const int64_t width = SizeOf(tensor.type);
  return cache.With(tensor, index * rows * cols, rows * cols,
                    [&](const std::byte* all) {
                      if (transposed) {
                        Transpose({all + wanted.first * width, width, cols,
                                   rows * width, wanted.count, wanted.step},
                                  out, stride);
                        return;
                      }
                      for (int64_t i = 0; i < wanted.count; ++i) {
                        std::memcpy(out + i * stride,
                                    all + wanted[i] * row_bytes(), row_bytes());
                      }
                    });
}

}  // namespace moe::pretrained

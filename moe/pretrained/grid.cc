#include "moe/pretrained/grid.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <list>
#include <mutex>
#include <thread>
#include <vector>

#include "moe/base/status.h"
#include "moe/base/tensor.h"
#include "moe/io/plain_rows.h"
#include "moe/simd/transpose.h"

namespace moe::pretrained {

namespace {

// Threads share the reading of an array in bands of this many elements.
constexpr int64_t kBand = 128 << 10;

absl::Status ReadBand(const Grid& grid, int64_t band, std::byte* array) {
  const int64_t size = grid.rows * grid.cols;
  const int64_t start = band * kBand;
  return grid.tensor.Read(grid.index * size + start,
                          std::min(kBand, size - start),
                          array + start * SizeOf(grid.tensor.type));
}

}  // namespace

GridCache::Slot& GridCache::Hold(const Grid& grid) {
  const std::string& name = grid.tensor.name;
  std::list<Slot>& slots = slots_[name.substr(name.rfind('.') + 1)];
  for (Slot& slot : slots) std::erase(slot.holders, std::this_thread::get_id());
  auto slot = std::ranges::find_if(slots, [&](const Slot& s) {
    return s.index == grid.index && s.tensor == name;
  });
  if (slot == slots.end()) {
    slot = std::ranges::find_if(
        slots, [](const Slot& s) { return s.holders.empty(); });
    if (slot == slots.end()) slot = slots.emplace(slot);
    const int64_t bytes = grid.rows * grid.row_bytes();
    if (slot->buffer.bytes() < bytes) slot->buffer = Buffer(bytes);
    slot->tensor = name;
    slot->index = grid.index;
    slot->next_band = slot->bands_done = 0;
  }
  slot->holders.push_back(std::this_thread::get_id());
  return *slot;
}

absl::StatusOr<const std::byte*> GridCache::Get(const Grid& grid) {
  const int64_t bands = CeilDiv(grid.rows * grid.cols, kBand);
  std::unique_lock lock(mutex_);
  Slot& slot = Hold(grid);
  auto* const memory = slot.buffer.As<std::byte>();
  while (slot.next_band < bands) {
    const int64_t band = slot.next_band++;
    lock.unlock();
    const absl::Status status =
        CatchFailures([&] { return ReadBand(grid, band, memory); });
    lock.lock();
    slot.status.Update(status);
    if (++slot.bands_done == bands) filled_.notify_all();
  }
  filled_.wait(lock, [&] { return slot.bands_done == bands; });
  MOE_RETURN_IF_ERROR(slot.status);
  return memory;
}

absl::Status Grid::Read(Rows wanted, int64_t stride, void* to, GridCache& cache,
                        Arena& scratch) const {
  auto* const out = static_cast<std::byte*>(to);
  const int64_t width = SizeOf(tensor.type);
  const int64_t bytes = row_bytes();
  if (wanted.step != 1) {
    // Reading the rows between costs less than a system call for each row.
    const Arena::Scope scope(scratch);
    const Rows covering{wanted.first / wanted.step * wanted.step,
                        wanted.count * wanted.step};
    std::byte* all =
        scratch.Allocate<std::byte>(covering.count * stride).data();
    MOE_RETURN_IF_ERROR(Read(covering, stride, all, cache, scratch));
    for (int64_t i = 0; i < wanted.count; ++i)
      std::memcpy(out + i * stride, all + (wanted[i] - covering.first) * stride,
                  stride);
    return absl::OkStatus();
  }
  if (!transposed) {
    return ReadRows(tensor, cols, index * rows + wanted.first, wanted.count,
                    stride, to);
  }
  MOE_ASSIGN_OR_RETURN(const std::byte* array, cache.Get(*this));
  Transpose(width, array + wanted.first * width, rows, cols, wanted.count, to,
            stride / width);
  for (int64_t i = 0; i < wanted.count; ++i)
    std::memset(out + i * stride + bytes, 0, stride - bytes);
  return absl::OkStatus();
}

}  // namespace moe::pretrained

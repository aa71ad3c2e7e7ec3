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

constexpr int64_t kBand = GridCache::kBand;

int64_t StoredRows(const Grid& grid) {
  return grid.transposed ? grid.cols : grid.rows;
}

absl::Status ReadBand(const Grid& grid, int64_t band, std::byte* bands,
                      Arena& scratch) {
  const int64_t width = SizeOf(grid.tensor.type);
  const int64_t length = grid.transposed ? grid.rows : grid.cols;
  const int64_t height = std::min(kBand, StoredRows(grid) - band * kBand);
  const int64_t start = band * kBand * length;
  const Arena::Scope scope(scratch);
  std::byte* const to = bands + start * width;
  std::byte* const stored =
      grid.transposed
          ? scratch.Allocate<std::byte>(height * length * width).data()
          : to;
  MOE_RETURN_IF_ERROR(grid.tensor.Read(
      grid.index * grid.rows * grid.cols + start, height * length, stored));
  if (grid.transposed) Transpose(stored, height, length, width, to);
  return absl::OkStatus();
}

}  // namespace

GridCache::Slot& GridCache::Hold(const Grid& grid) {
  std::list<Slot>& slots = slots_[grid.tensor.name];
  for (Slot& slot : slots) std::erase(slot.holders, std::this_thread::get_id());
  auto slot = std::ranges::find(slots, grid.index, &Slot::index);
  if (slot == slots.end()) {
    slot = std::ranges::find_if(
        slots, [](const Slot& s) { return s.holders.empty(); });
    if (slot == slots.end())
      slot = slots.insert(slot, {Buffer(grid.rows * grid.row_bytes())});
    slot->index = grid.index;
    slot->next_band = slot->bands_done = 0;
  }
  slot->holders.push_back(std::this_thread::get_id());
  return *slot;
}

absl::StatusOr<const std::byte*> GridCache::Get(const Grid& grid,
                                                Arena& scratch) {
  const int64_t bands = CeilDiv(StoredRows(grid), kBand);
  std::unique_lock lock(mutex_);
  Slot& slot = Hold(grid);
  auto* const memory = slot.buffer.As<std::byte>();
  while (slot.next_band < bands) {
    const int64_t band = slot.next_band++;
    lock.unlock();
    const absl::Status status =
        CatchOutOfMemory([&] { return ReadBand(grid, band, memory, scratch); });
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
  if (!transposed && wanted.step == 1) {
    return ReadRows(tensor, cols, index * rows + wanted.first, wanted.count,
                    stride, to);
  }
  MOE_ASSIGN_OR_RETURN(const std::byte* bands, cache.Get(*this, scratch));
  auto* const out = static_cast<std::byte*>(to);
  // A row has a piece in each band if it was stored as a column.
  const int64_t bytes = row_bytes();
  const int64_t longest = transposed ? kBand * SizeOf(tensor.type) : bytes;
  for (int64_t done = 0; done < bytes; done += longest) {
    const int64_t piece = std::min(longest, bytes - done);
    for (int64_t i = 0; i < wanted.count; ++i) {
      std::memcpy(out + i * stride + done,
                  bands + done * rows + wanted[i] * piece, piece);
    }
  }
  for (int64_t i = 0; i < wanted.count; ++i)
    std::memset(out + i * stride + bytes, 0, stride - bytes);
  return absl::OkStatus();
}

}  // namespace moe::pretrained

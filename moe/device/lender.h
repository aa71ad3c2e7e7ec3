// Where a GPU's memory comes from, in a process whose host keeps that memory in
// an allocator of its own, as PyTorch does. Thread-safe.

#ifndef MOE_DEVICE_LENDER_H_
#define MOE_DEVICE_LENDER_H_

#include <cstdint>
#include <memory>

namespace moe {

// Returns memory on the device with that number, which goes back with the
// pointer; or null, to leave it to the device. Work that was queued on the
// caller's stream may still be using it, and may go on after it is back. Fails
// by throwing DeviceFailure.
using Lender = std::shared_ptr<void> (*)(int device, int64_t bytes);

// For all later allocations.
void SetLender(Lender lender);

// These two are for devices.
// Null if none is lent.
void* BorrowMemory(int device, int64_t bytes);
// False if the memory was not borrowed.
bool ReturnMemory(void* memory);

}  // namespace moe

#endif  // MOE_DEVICE_LENDER_H_

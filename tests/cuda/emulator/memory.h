// The emulated GPU's memory. It starts as NaN, has AddressSanitizer's guards
// around each allocation, and is unreadable except during the GPU's own work,
// so that host code which reads through a device's address crashes. For one
// caller at a time.

#ifndef TESTS_CUDA_EMULATOR_MEMORY_H_
#define TESTS_CUDA_EMULATOR_MEMORY_H_

#include <cstddef>

namespace moe::emulator {

inline constexpr size_t kCapacity = size_t{1} << 30;

// Null if there is no room.
void* Allocate(size_t bytes);
// False if `memory` is not an allocation.
bool Free(void* memory);
size_t FreeBytes();

// Lets main memory pass for the GPU's, for tensors that a test cannot allocate
// itself, until Disown.
void Adopt(const void* memory, size_t bytes);
void Disown();

bool IsDeviceAddress(const void* address);

// While it lives, the memory can be read and written.
class Access {
 public:
  Access();
  Access(const Access&) = delete;
  Access& operator=(const Access&) = delete;
  ~Access();
};

// Aborts if a word of a kernel's argument is an address in main memory.
void RequireNoHostAddress(const void* argument, size_t bytes);

}  // namespace moe::emulator

#endif  // TESTS_CUDA_EMULATOR_MEMORY_H_

// Runs a CUDA kernel's source on the host: one block at a time, with a fibre
// for each thread. Blocks, warps and lanes go in a shuffled order, each as far
// as it can, so that a missing barrier gives a wrong result. It says nothing of
// speed, or of the order in which a GPU's memory shows writes.

#ifndef TESTS_CUDA_EMULATOR_BLOCK_H_
#define TESTS_CUDA_EMULATOR_BLOCK_H_

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>

namespace moe::emulator {

struct Index {
  // NOLINTNEXTLINE(google-explicit-constructor): as CUDA's dim3.
  constexpr Index(unsigned x = 1, unsigned y = 1, unsigned z = 1)
      : x(x), y(y), z(z) {}
  constexpr int64_t count() const { return int64_t{x} * y * z; }

  unsigned x;
  unsigned y;
  unsigned z;
};

// Of the thread that is running.
struct Place {
  Index thread;
  Index block;
  Index block_size;
  Index grid_size;
  int lane = 0;
};
extern Place place;

inline constexpr int kLanes = 32;
inline constexpr int kMostThreads = 1024;
inline constexpr size_t kMostSharedBytes = 48 << 10;

// Shared memory starts as NaN, and AddressSanitizer guards its end. For one
// caller at a time.
void RunGrid(Index grid, Index block, size_t shared_bytes,
             const std::function<void()>& kernel);

// The rest is for kernels.

void WaitForBlock();

struct Message {
  template <typename T>
  T As() const {
    T value;
    std::memcpy(&value, bytes, sizeof value);
    return value;
  }

  std::byte bytes[24];
};

// Waits for all 32 lanes of the warp, and returns what each has sent. Aborts if
// one has ended, or waits for the block instead.
const Message* Exchange(const Message& message);

template <typename T>
const Message* ExchangeValue(const T& value) {
  static_assert(sizeof value <= sizeof(Message));
  Message message{};
  std::memcpy(message.bytes, &value, sizeof value);
  return Exchange(message);
}

// Prints `fault` and aborts, unless `holds`.
void Require(bool holds, const char* fault);

}  // namespace moe::emulator

#endif  // TESTS_CUDA_EMULATOR_BLOCK_H_

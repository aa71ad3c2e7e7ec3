// The emulated GPU notices the faults that it is there to notice.

#include <cmath>
#include <cstdint>
#include <numeric>
#include <vector>

#include "cuda_runtime.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"

// NOLINTNEXTLINE(readability-identifier-naming)
extern __shared__ uint4 moe_shared_memory[];

namespace {

constexpr int kThreads = 64;
constexpr size_t kBytes = kThreads * sizeof(float);

float* NewFloats() {
  void* memory = nullptr;
  cudaMalloc(&memory, kBytes);
  return static_cast<float*>(memory);
}

// What one block of `kernel` writes.
std::vector<float> ResultOf(void (*kernel)(float*), float* out = NewFloats()) {
  const cudaLaunchConfig_t config{1, kThreads, kBytes, nullptr};
  cudaLaunchKernelEx(&config, kernel, out);
  std::vector<float> result(kThreads);
  cudaMemcpyAsync(result.data(), out, kBytes, cudaMemcpyDefault, nullptr);
  cudaStreamSynchronize(nullptr);
  return result;
}

template <bool kWaits, int kDistance>
void SwapWithNeighbour(float* out) {
  auto* shared = reinterpret_cast<float*>(moe_shared_memory);
  shared[threadIdx.x] = static_cast<float>(threadIdx.x ^ kDistance);
  if (kWaits) __syncthreads();
  out[threadIdx.x] = shared[threadIdx.x ^ kDistance];
}

TEST(Emulator, ShowsAMissingBarrier) {
  std::vector<float> expected(kThreads);
  std::iota(expected.begin(), expected.end(), 0);
  EXPECT_EQ(ResultOf(SwapWithNeighbour<true, 32>), expected);
  EXPECT_EQ(ResultOf(SwapWithNeighbour<true, 1>), expected);
  EXPECT_NE(ResultOf(SwapWithNeighbour<false, 32>), expected);
  EXPECT_NE(ResultOf(SwapWithNeighbour<false, 1>), expected);
}

TEST(Emulator, ShowsWhatWasNotWritten) {
  EXPECT_THAT(ResultOf([](float*) {}), ::testing::Each(::testing::IsNan()));
}

TEST(Emulator, RunsNothingUntilSomebodyWaits) {
  std::vector<float> result(kThreads, 1);
  cudaMemcpyAsync(result.data(), NewFloats(), kBytes, cudaMemcpyDefault,
                  nullptr);
  EXPECT_EQ(result[0], 1);
  cudaDeviceSynchronize();
  EXPECT_TRUE(std::isnan(result[0]));
}

TEST(EmulatorDeathTest, StopsAtAnAccessOutOfBounds) {
  EXPECT_DEATH(ResultOf([](float* out) { out[threadIdx.x + 1] = 0; }),
               "AddressSanitizer");
  EXPECT_DEATH(
      ResultOf([](float* out) {
        out[0] = reinterpret_cast<float*>(moe_shared_memory)[threadIdx.x + 1];
      }),
      "AddressSanitizer");
}

TEST(EmulatorDeathTest, StopsAtAnAddressFromTheOtherSide) {
  EXPECT_DEATH(*static_cast<volatile float*>(NewFloats()) = 0, "SEGV");
  std::vector<float> host(kThreads);
  EXPECT_DEATH(ResultOf([](float*) {}, host.data()), "address in main memory");
}

TEST(EmulatorDeathTest, StopsAtABarrierThatNotAllReach) {
  EXPECT_DEATH(ResultOf([](float*) {
                 if (threadIdx.x > 0) __syncwarp();
               }),
               "only some lanes");
  EXPECT_DEATH(ResultOf([](float*) {
                 if (threadIdx.x < 32) __syncthreads();
               }),
               "only some threads");
}

}  // namespace

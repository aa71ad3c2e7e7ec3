// Queues kernels on a context's stream, and the two shapes that most of them
// have: a thread for each vector of a tensor, or a warp for each row.

#ifndef BACKENDS_CUDA_KERNELS_LAUNCH_H_
#define BACKENDS_CUDA_KERNELS_LAUNCH_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "backends/cuda/gpu.h"
#include "backends/cuda/kernels/vectors.h"
#include "cuda_runtime.h"
#include "moe/base/context.h"

// NOLINTNEXTLINE(readability-identifier-naming): the block's dynamic memory.
extern __shared__ uint4 moe_shared_memory[];

namespace moe::cuda {

inline constexpr int kWarp = 32;
inline constexpr unsigned kAllLanes = 0xFFFFFFFF;
inline constexpr int kBlockThreads = 256;
// The most blocks along a grid's second or third axis.
inline constexpr int64_t kMostBlocksAcross = 65535;

template <typename T>
__device__ T* SharedMemory() {
  return reinterpret_cast<T*>(moe_shared_memory);
}

// For blocks whose first axis is whole warps.
__device__ inline int Lane() { return static_cast<int>(threadIdx.x) % kWarp; }

// Every lane gets the same sum, whose order is fixed.
template <typename T>
__device__ T WarpSum(T value) {
  MOE_UNROLL
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  return value;
}

struct LaunchShape {
  dim3 grid;
  dim3 block;
  int64_t shared_bytes = 0;
};

// An empty grid queues nothing.
template <typename... Parameters, typename... Arguments>
void Launch(const Context& context, void (*kernel)(Parameters...),
            const LaunchShape& shape, const Arguments&... arguments) {
  if (shape.grid.x == 0 || shape.grid.y == 0 || shape.grid.z == 0) return;
  const Gpu::Use use(GpuOf(context));
  cudaLaunchConfig_t config{};
  config.gridDim = shape.grid;
  config.blockDim = shape.block;
  config.dynamicSmemBytes = static_cast<size_t>(shape.shared_bytes);
  config.stream = StreamOf(context);
  Check(cudaLaunchKernelEx(&config, kernel, arguments...), "starting a kernel");
}

template <typename Body>
__global__ void __launch_bounds__(kBlockThreads)
    EachVectorKernel(int64_t rows, int64_t cols, Body body) {
  const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  if (row >= rows) return;
  for (int64_t vector = int64_t{blockIdx.y} * blockDim.x + threadIdx.x;
       vector * kVector < cols; vector += int64_t{gridDim.y} * blockDim.x) {
    body(row, static_cast<int>(vector * kVector));
  }
}

// Runs body(row, col) in a thread for each vector.
template <typename Body>
void ForEachVector(const Context& context, int64_t rows, int64_t cols,
                   const Body& body) {
  if (cols == 0) return;
  const int64_t vectors = CeilDiv(cols, kVector);
  const int64_t across =
      std::min(CeilDiv(vectors, kBlockThreads), kMostBlocksAcross);
  const int64_t width =
      std::min<int64_t>(CeilDiv(vectors, across), kBlockThreads);
  const int64_t height = std::clamp<int64_t>(rows, 1, kBlockThreads / width);
  Launch(context, EachVectorKernel<Body>,
         {dim3(CeilDiv(rows, height), across), dim3(width, height)}, rows, cols,
         body);
}

inline constexpr int kRowsPerBlock = 4;

template <typename Body>
__global__ void __launch_bounds__(kRowsPerBlock* kWarp)
    EachRowKernel(int64_t rows, Body body) {
  const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  if (row < rows) body(row);
}

// Runs body(row) in all the lanes of a warp for each row. Each warp has
// `shared_words` 32-bit words to itself, at WarpMemory(shared_words).
template <typename Body>
void ForEachRow(const Context& context, int64_t rows, const Body& body,
                int64_t shared_words = 0) {
  constexpr int64_t kSharedWords = (48 << 10) / 4;  // Without opting in.
  const int64_t warps = std::clamp<int64_t>(
      std::min(rows, kSharedWords / std::max<int64_t>(shared_words, 1)), 1,
      kRowsPerBlock);
  Launch(context, EachRowKernel<Body>,
         {dim3(CeilDiv(rows, warps)), dim3(kWarp, warps),
          warps * shared_words * 4},
         rows, body);
}

__device__ inline float* WarpMemory(int shared_words) {
  return SharedMemory<float>() + int64_t{threadIdx.y} * shared_words;
}

// Calls body(col) for this lane's share of a row's vectors.
template <typename Body>
__device__ void ForLanesVectors(int cols, const Body& body) {
  for (int col = Lane() * kVector; col < cols; col += kWarp * kVector) {
    body(col);
  }
}

}  // namespace moe::cuda

#endif  // BACKENDS_CUDA_KERNELS_LAUNCH_H_

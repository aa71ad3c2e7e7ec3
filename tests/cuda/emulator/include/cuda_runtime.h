// Stands in for the part of CUDA that the backend and its tests use. It is
// stricter than a GPU: queued work runs only when somebody waits for it, and no
// stream waits for another.

#ifndef TESTS_CUDA_EMULATOR_INCLUDE_CUDA_RUNTIME_H_
#define TESTS_CUDA_EMULATOR_INCLUDE_CUDA_RUNTIME_H_

#include <bit>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <functional>

#include "tests/cuda/emulator/block.h"
#include "tests/cuda/emulator/memory.h"

// NOLINTBEGIN: these are CUDA's names.

#define __global__
#define __device__
#define __shared__
#define __launch_bounds__(...)

using dim3 = moe::emulator::Index;
inline constexpr const dim3& threadIdx = moe::emulator::place.thread;
inline constexpr const dim3& blockIdx = moe::emulator::place.block;
inline constexpr const dim3& blockDim = moe::emulator::place.block_size;
inline constexpr const dim3& gridDim = moe::emulator::place.grid_size;

struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};
struct alignas(16) float4 {
  float x, y, z, w;
};

inline float __uint_as_float(uint32_t bits) {
  return std::bit_cast<float>(bits);
}
inline uint32_t __float_as_uint(float value) {
  return std::bit_cast<uint32_t>(value);
}
// Each of the selector's lowest four nibbles picks a byte, by its low 3 bits.
inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i)
    result |= (bytes >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
  return result;
}
inline int __popc(unsigned bits) { return std::popcount(bits); }
inline int __clz(int bits) { return std::countl_zero(unsigned(bits)); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
template <std::integral T>
T atomicAdd(T* sum, T term) {
  return (*sum += term) - term;
}

inline void __syncthreads() { moe::emulator::WaitForBlock(); }
inline void __syncwarp() { moe::emulator::Exchange({}); }

template <typename T>
T __shfl_sync(unsigned mask, T value, int lane) {
  moe::emulator::Require(mask == ~0U, "only whole warps are emulated");
  return moe::emulator::ExchangeValue(value)[lane % 32].template As<T>();
}
template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int bits) {
  return __shfl_sync(mask, value, moe::emulator::place.lane ^ bits);
}
template <typename T>
T __shfl_up_sync(unsigned mask, T value, int distance) {
  const int lane = moe::emulator::place.lane;
  return __shfl_sync(mask, value, lane < distance ? lane : lane - distance);
}
unsigned __ballot_sync(unsigned mask, bool vote);
unsigned __match_any_sync(unsigned mask, int value);
unsigned __reduce_max_sync(unsigned mask, unsigned value);
unsigned __reduce_min_sync(unsigned mask, unsigned value);

enum cudaError_t {
  cudaSuccess,
  cudaErrorInvalidValue,
  cudaErrorMemoryAllocation,
  cudaErrorInvalidConfiguration,
  cudaErrorNoDevice,
  cudaErrorStreamCaptureUnsupported,
};
enum cudaDeviceAttr {
  cudaDevAttrMultiProcessorCount,
  cudaDevAttrComputeCapabilityMajor
};
enum cudaMemoryType {
  cudaMemoryTypeUnregistered,
  cudaMemoryTypeDevice,
  cudaMemoryTypeManaged
};
enum cudaMemcpyKind { cudaMemcpyDefault };
enum cudaStreamCaptureMode {
  cudaStreamCaptureModeGlobal,
  cudaStreamCaptureModeRelaxed
};
enum cudaStreamCaptureStatus {
  cudaStreamCaptureStatusNone,
  cudaStreamCaptureStatusActive
};

struct cudaPointerAttributes {
  cudaMemoryType type;
  int device;
};

using cudaStream_t = struct EmulatedQueue*;
using cudaGraph_t = EmulatedQueue*;
using cudaGraphExec_t = EmulatedQueue*;
using cudaGraphNode_t = void*;
extern const cudaStream_t cudaStreamPerThread;
inline constexpr unsigned cudaStreamNonBlocking = 1;

const char* cudaGetErrorString(cudaError_t error);
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaGetDeviceCount(int* count);
cudaError_t cudaGetDevice(int* ordinal);
cudaError_t cudaSetDevice(int ordinal);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute,
                                   int ordinal);
cudaError_t cudaDeviceSynchronize();
// Only a second GPU would need the driver.
inline constexpr int cudaEnableDefault = 0;
inline cudaError_t cudaGetDriverEntryPointByVersion(const char*, void**,
                                                    unsigned, int) {
  return cudaErrorInvalidValue;
}

cudaError_t cudaMalloc(void** memory, size_t bytes);
cudaError_t cudaFree(void* memory);
cudaError_t cudaMemGetInfo(size_t* left, size_t* total);
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* found,
                                     const void* address);
cudaError_t cudaMemcpy2DAsync(void* to, size_t to_pitch, const void* from,
                              size_t from_pitch, size_t bytes, size_t rows,
                              cudaMemcpyKind kind, cudaStream_t stream);
inline cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes,
                                   cudaMemcpyKind kind, cudaStream_t stream) {
  return cudaMemcpy2DAsync(to, bytes, from, bytes, bytes, 1, kind, stream);
}
cudaError_t cudaMemset2DAsync(void* to, size_t pitch, int value, size_t bytes,
                              size_t rows, cudaStream_t stream);
inline cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes,
                                   cudaStream_t stream) {
  return cudaMemset2DAsync(to, bytes, value, bytes, 1, stream);
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags);
cudaError_t cudaStreamDestroy(cudaStream_t stream);
cudaError_t cudaStreamSynchronize(cudaStream_t stream);
cudaError_t cudaStreamIsCapturing(cudaStream_t stream,
                                  cudaStreamCaptureStatus* status);
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode);
cudaError_t cudaStreamBeginCapture(cudaStream_t stream,
                                   cudaStreamCaptureMode mode);
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph);
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes,
                              size_t* count);
cudaError_t cudaGraphInstantiate(cudaGraphExec_t* runnable, cudaGraph_t graph,
                                 unsigned long long flags);
cudaError_t cudaGraphLaunch(cudaGraphExec_t runnable, cudaStream_t stream);
cudaError_t cudaGraphDestroy(cudaGraph_t graph);
inline cudaError_t cudaGraphExecDestroy(cudaGraphExec_t runnable) {
  return cudaGraphDestroy(runnable);
}

struct cudaLaunchConfig_t {
  dim3 gridDim;
  dim3 blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

namespace moe::emulator {

// Queues any work that uses the GPU's memory.
void Enqueue(cudaStream_t stream, std::function<void()> work);
cudaError_t EnqueueKernel(const cudaLaunchConfig_t& config,
                          std::function<void()> kernel);

template <typename T>
void CheckArgument(T argument) {
#if __has_builtin(__builtin_clear_padding)
  __builtin_clear_padding(&argument);
  RequireNoHostAddress(&argument, sizeof argument);
#endif
}

}  // namespace moe::emulator

template <typename... Parameters, typename... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config,
                               void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  static_assert((sizeof(Parameters) + ... + 0) <= 4096);
  (moe::emulator::CheckArgument<Parameters>(arguments), ...);
  return moe::emulator::EnqueueKernel(*config, [=] { kernel(arguments...); });
}

// NOLINTEND

#endif  // TESTS_CUDA_EMULATOR_INCLUDE_CUDA_RUNTIME_H_

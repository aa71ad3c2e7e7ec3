// The emulated GPU's streams and graphs, and the calls of the CUDA runtime.

#include <cstring>
#include <functional>
#include <mutex>
#include <set>
#include <utility>
#include <vector>

#include "absl/base/no_destructor.h"
#include "cuda_runtime.h"

// A stream or a graph.
struct EmulatedQueue {
  std::vector<std::function<void()>> work;
  EmulatedQueue* capture = nullptr;  // The graph that new work goes to.
};

namespace moe::emulator {
namespace {

std::recursive_mutex mutex;
thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;
int captures = 0;

std::set<EmulatedQueue*>& Streams() {
  static absl::NoDestructor<std::set<EmulatedQueue*>> streams;
  return *streams;
}

EmulatedQueue& QueueOf(cudaStream_t stream) {
  static absl::NoDestructor<EmulatedQueue> default_stream;
  return **Streams()
               .insert(stream == nullptr ? &*default_stream : stream)
               .first;
}

cudaError_t Drain(EmulatedQueue& queue) {
  if (queue.capture != nullptr) return cudaErrorStreamCaptureUnsupported;
  if (queue.work.empty()) return cudaSuccess;
  const Access access;
  for (const auto& work : std::exchange(queue.work, {})) work();
  return cudaSuccess;
}

}  // namespace

void Enqueue(cudaStream_t stream, std::function<void()> work) {
  const std::lock_guard lock(mutex);
  EmulatedQueue& queue = QueueOf(stream);
  (queue.capture != nullptr ? *queue.capture : queue)
      .work.push_back(std::move(work));
}

cudaError_t EnqueueKernel(const cudaLaunchConfig_t& config,
                          std::function<void()> kernel) {
  constexpr unsigned kMostAcross = 65535;
  const dim3& grid = config.gridDim;
  if (grid.count() == 0 || grid.y > kMostAcross || grid.z > kMostAcross ||
      config.blockDim.count() == 0 || config.blockDim.count() > kMostThreads ||
      config.dynamicSmemBytes > kMostSharedBytes) {
    return cudaErrorInvalidConfiguration;
  }
  Enqueue(config.stream, [config, kernel = std::move(kernel)] {
    RunGrid(config.gridDim, config.blockDim, config.dynamicSmemBytes, kernel);
  });
  return cudaSuccess;
}

}  // namespace moe::emulator

// NOLINTBEGIN(readability-identifier-naming,google-*): these are CUDA's names.

using namespace moe::emulator;

EmulatedQueue* const cudaStreamPerThread = new EmulatedQueue;

const char* cudaGetErrorString(cudaError_t error) {
  constexpr const char* kTexts[] = {
      "no error",
      "invalid argument",
      "out of memory",
      "invalid configuration argument",
      "no CUDA-capable device is detected",
      "operation not permitted when stream is capturing"};
  return kTexts[error];
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = 1;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* ordinal) {
  *ordinal = 0;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int ordinal) {
  return ordinal == 0 ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute,
                                   int ordinal) {
  *value = attribute == cudaDevAttrComputeCapabilityMajor ? 9 : 1;
  return cudaSetDevice(ordinal);
}

cudaError_t cudaDeviceSynchronize() {
  const std::lock_guard lock(mutex);
  if (captures > 0) return cudaErrorStreamCaptureUnsupported;
  for (EmulatedQueue* stream : Streams()) Drain(*stream);
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** memory, size_t bytes) {
  const std::lock_guard lock(mutex);
  if (captures > 0 && capture_mode != cudaStreamCaptureModeRelaxed)
    return cudaErrorStreamCaptureUnsupported;
  *memory = Allocate(bytes);
  return *memory == nullptr ? cudaErrorMemoryAllocation : cudaSuccess;
}

cudaError_t cudaFree(void* memory) {
  const std::lock_guard lock(mutex);
  Require(cudaDeviceSynchronize() == cudaSuccess,
          "memory was freed during a capture");
  Require(Free(memory), "what was freed is not an allocation");
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* left, size_t* total) {
  const std::lock_guard lock(mutex);
  *left = FreeBytes();
  *total = kCapacity;
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* found,
                                     const void* address) {
  *found = {IsDeviceAddress(address) ? cudaMemoryTypeDevice
                                     : cudaMemoryTypeUnregistered,
            0};
  return cudaSuccess;
}

cudaError_t cudaMemcpy2DAsync(void* to, size_t to_pitch, const void* from,
                              size_t from_pitch, size_t bytes, size_t rows,
                              cudaMemcpyKind /*kind*/, cudaStream_t stream) {
  if (bytes > to_pitch || bytes > from_pitch) return cudaErrorInvalidValue;
  Enqueue(stream, [=] {
    for (size_t row = 0; row < rows; ++row) {
      std::memcpy(static_cast<char*>(to) + row * to_pitch,
                  static_cast<const char*>(from) + row * from_pitch, bytes);
    }
  });
  return cudaSuccess;
}

cudaError_t cudaMemset2DAsync(void* to, size_t pitch, int value, size_t bytes,
                              size_t rows, cudaStream_t stream) {
  if (bytes > pitch || !IsDeviceAddress(to)) return cudaErrorInvalidValue;
  Enqueue(stream, [=] {
    for (size_t row = 0; row < rows; ++row)
      std::memset(static_cast<char*>(to) + row * pitch, value, bytes);
  });
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream,
                                      unsigned /*flags*/) {
  *stream = new EmulatedQueue;
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  const std::lock_guard lock(mutex);
  const cudaError_t error = Drain(*stream);
  Streams().erase(stream);
  delete stream;
  return error;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  const std::lock_guard lock(mutex);
  return Drain(QueueOf(stream));
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream,
                                  cudaStreamCaptureStatus* status) {
  const std::lock_guard lock(mutex);
  *status = QueueOf(stream).capture == nullptr ? cudaStreamCaptureStatusNone
                                               : cudaStreamCaptureStatusActive;
  return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream,
                                   cudaStreamCaptureMode /*mode*/) {
  const std::lock_guard lock(mutex);
  if (stream == nullptr) return cudaErrorStreamCaptureUnsupported;
  ++captures;
  QueueOf(stream).capture = new EmulatedQueue;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  const std::lock_guard lock(mutex);
  --captures;
  *graph = std::exchange(stream->capture, nullptr);
  return cudaSuccess;
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* /*nodes*/,
                              size_t* count) {
  *count = graph->work.size();
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* runnable, cudaGraph_t graph,
                                 unsigned long long /*flags*/) {
  *runnable = new EmulatedQueue(*graph);
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t runnable, cudaStream_t stream) {
  for (const auto& work : runnable->work) Enqueue(stream, work);
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

// NOLINTEND(readability-identifier-naming,google-*)

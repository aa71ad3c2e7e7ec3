// What an engine brings to a layer on a GPU: tensors, a stream and graphs. They
// use the CUDA runtime directly, and work on a real GPU or the emulated one.

#ifndef TESTS_CUDA_DEVICE_VALUES_H_
#define TESTS_CUDA_DEVICE_VALUES_H_

#include <cstdint>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "cuda_runtime.h"
#include "gtest/gtest.h"
#include "moe/base/tensor.h"

#define EXPECT_CUDA(call) EXPECT_EQ(call, cudaSuccess)

namespace moe::kit {

template <typename T>
class DeviceValues {
 public:
  explicit DeviceValues(const std::vector<T>& values) : count_(values.size()) {
    EXPECT_CUDA(cudaMalloc(&memory_, count_ * sizeof(T)));
    Set(values);
  }
  explicit DeviceValues(size_t count) : DeviceValues(std::vector<T>(count)) {}
  DeviceValues(const DeviceValues&) = delete;
  DeviceValues& operator=(const DeviceValues&) = delete;
  ~DeviceValues() { EXPECT_CUDA(cudaFree(memory_)); }

  std::span<T> span() const { return {static_cast<T*>(memory_), count_}; }
  Tensor Rows(int64_t width) const {
    return {span().data(), static_cast<int64_t>(count_) / width, width};
  }

  void Set(const std::vector<T>& values) const { Copy(values.data(), memory_); }
  std::vector<T> Get() const {
    std::vector<T> values(count_);
    Copy(memory_, values.data());
    return values;
  }

 private:
  void Copy(const void* from, void* to) const {
    EXPECT_CUDA(cudaDeviceSynchronize());
    EXPECT_CUDA(cudaMemcpyAsync(to, from, count_ * sizeof(T), cudaMemcpyDefault,
                                nullptr));
    EXPECT_CUDA(cudaDeviceSynchronize());
  }

  size_t count_;
  void* memory_ = nullptr;
};

class OwnStream {
 public:
  OwnStream() {
    EXPECT_CUDA(cudaStreamCreateWithFlags(&handle_, cudaStreamNonBlocking));
  }
  OwnStream(const OwnStream&) = delete;
  OwnStream& operator=(const OwnStream&) = delete;
  ~OwnStream() { EXPECT_CUDA(cudaStreamDestroy(handle_)); }

  cudaStream_t handle() const { return handle_; }

 private:
  cudaStream_t handle_ = nullptr;
};

// What `body` queues on the stream. Capture fails if it waits for the GPU.
class Graph {
 public:
  Graph(const OwnStream& stream, absl::FunctionRef<void()> body)
      : stream_(stream.handle()) {
    cudaGraph_t graph = nullptr;
    EXPECT_CUDA(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeGlobal));
    body();
    EXPECT_CUDA(cudaStreamEndCapture(stream_, &graph));
    EXPECT_CUDA(cudaGraphGetNodes(graph, nullptr, &nodes_));
    EXPECT_CUDA(cudaGraphInstantiate(&runnable_, graph, 0));
    EXPECT_CUDA(cudaGraphDestroy(graph));
  }
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;
  ~Graph() { EXPECT_CUDA(cudaGraphExecDestroy(runnable_)); }

  size_t nodes() const { return nodes_; }
  void Replay() const { EXPECT_CUDA(cudaGraphLaunch(runnable_, stream_)); }

 private:
  cudaStream_t stream_;
  cudaGraphExec_t runnable_ = nullptr;
  size_t nodes_ = 0;
};

}  // namespace moe::kit

#endif  // TESTS_CUDA_DEVICE_VALUES_H_

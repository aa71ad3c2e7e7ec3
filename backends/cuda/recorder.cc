// A Recorder on a CUDA stream and a CUDA graph.

#include <memory>
#include <utility>

#include "backends/cuda/gpu.h"

namespace moe::cuda {
namespace {

class GraphRecorder final : public Recorder {
 public:
  explicit GraphRecorder(const Gpu& gpu) : gpu_(gpu) {
    const Gpu::Use use(gpu_);
    Check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking),
          "creating a stream");
  }
  GraphRecorder(const GraphRecorder&) = delete;
  GraphRecorder& operator=(const GraphRecorder&) = delete;

  // There is nobody to tell of a failure.
  ~GraphRecorder() override {
    if (runnable_ != nullptr) cudaGraphExecDestroy(runnable_);
    cudaStreamDestroy(stream_);
  }

  void* stream() const override { return stream_; }

  void Record(absl::FunctionRef<void()> body) override {
    const Gpu::Use use(gpu_);
    if (runnable_ != nullptr)
      Check(cudaGraphExecDestroy(std::exchange(runnable_, nullptr)), kDoing);
    cudaGraph_t graph = nullptr;
    Check(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeRelaxed),
          kDoing);
    try {
      body();
    } catch (...) {
      if (cudaStreamEndCapture(stream_, &graph) == cudaSuccess)
        cudaGraphDestroy(graph);
      throw;
    }
    Check(cudaStreamEndCapture(stream_, &graph), kDoing);
    const cudaError_t made = cudaGraphInstantiate(&runnable_, graph, 0);
    Check(cudaGraphDestroy(graph), kDoing);
    Check(made, kDoing);
  }

  void Replay() override {
    const Gpu::Use use(gpu_);
    Check(cudaGraphLaunch(runnable_, stream_), "starting a graph");
  }

 private:
  static constexpr char kDoing[] = "recording a graph";

  const Gpu& gpu_;
  cudaStream_t stream_ = nullptr;
  cudaGraphExec_t runnable_ = nullptr;
};

}  // namespace

std::unique_ptr<Recorder> Gpu::NewRecorder() const {
  return std::make_unique<GraphRecorder>(*this);
}

}  // namespace moe::cuda

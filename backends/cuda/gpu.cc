#include "backends/cuda/gpu.h"

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string_view>

#include "absl/base/no_destructor.h"
#include "absl/strings/str_cat.h"
#include "moe/base/status.h"
#include "moe/device/lender.h"

namespace moe::cuda {
namespace {

constexpr int kOldestGeneration = 8;

// While it lives, this thread may allocate during the capture of a graph.
class RelaxedCapture {
 public:
  RelaxedCapture() {
    Check(cudaThreadExchangeStreamCaptureMode(&mode_), "allocating");
  }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

// The runtime has no call for this, so it finds the driver's.
bool ThreadHasContext() {
  constexpr unsigned kInterfaceVersion = 12000;
  void* function = nullptr;
  Check(cudaGetDriverEntryPointByVersion("cuCtxGetCurrent", &function,
                                         kInterfaceVersion, cudaEnableDefault),
        "choosing the GPU");
  void* context = nullptr;
  return function == nullptr ||
         reinterpret_cast<int (*)(void**)>(function)(&context) != 0 ||
         context != nullptr;
}

// A two-dimensional operation is slower, and limits its pitch.
bool IsOneRun(ConstTensor tensor) {
  return tensor.rows == 1 || tensor.stride == tensor.cols;
}

int64_t RowBytes(ConstTensor tensor) {
  return tensor.cols * SizeOf(tensor.type);
}
int64_t Pitch(ConstTensor tensor) {
  return tensor.stride * SizeOf(tensor.type);
}

class GpuStream final : public Stream {
 public:
  GpuStream(const Gpu& gpu, cudaStream_t handle) : gpu_(gpu), handle_(handle) {}

  cudaStream_t handle() const { return handle_; }

  void Copy(ConstTensor from, Tensor to) override {
    if (to.rows == 0 || (IsOneRun(from) && IsOneRun(to))) {
      return Copy(from.data, to.data, to.rows * RowBytes(to));
    }
    Copying(from.data, to.data, [&] {
      return cudaMemcpy2DAsync(to.data, Pitch(to), from.data, Pitch(from),
                               RowBytes(to), to.rows, cudaMemcpyDefault,
                               handle_);
    });
  }

  void Copy(const void* from, void* to, int64_t bytes) override {
    if (bytes == 0) return;
    Copying(from, to, [&] {
      return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, handle_);
    });
  }

  void FillWithZeros(Tensor tensor) override {
    if (tensor.rows == 0 || tensor.cols == 0) return;
    const Gpu::Use use(gpu_);
    Check(IsOneRun(tensor)
              ? cudaMemsetAsync(tensor.data, 0, tensor.rows * RowBytes(tensor),
                                handle_)
              : cudaMemset2DAsync(tensor.data, Pitch(tensor), 0,
                                  RowBytes(tensor), tensor.rows, handle_),
          "clearing memory");
  }

  void Wait() override {
    const Gpu::Use use(gpu_);
    Check(cudaStreamSynchronize(handle_), "waiting for the stream");
  }

  bool Capturing() const override {
    const Gpu::Use use(gpu_);
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    Check(cudaStreamIsCapturing(handle_, &status), "asking about the stream");
    return status != cudaStreamCaptureStatusNone;
  }

 private:
  template <typename Queue>
  void Copying(const void* from, const void* to, const Queue& queue) {
    const Gpu::Use use(gpu_);
    const bool crosses = !gpu_.Holds(from) || !gpu_.Holds(to);
    if (crosses && Capturing()) {
      throw DeviceFailure(absl::FailedPreconditionError(
          "this call cannot be captured in a CUDA graph: it uses main memory, "
          "for a tensor, a mask or a router that decides on the host"));
    }
    Check(queue(), "copying");
    // With pinned memory the copy would otherwise outlast the call.
    if (crosses) Wait();
  }

  const Gpu& gpu_;
  cudaStream_t handle_;
};

}  // namespace

void Check(cudaError_t error, std::string_view doing) {
  if (error == cudaSuccess) return;
  cudaGetLastError();  // Or the next call would report it again.
  throw DeviceFailure(
      error == cudaErrorMemoryAllocation
          ? absl::ResourceExhaustedError(
                absl::StrCat("out of GPU memory, while ", doing))
          : absl::InternalError(absl::StrCat("CUDA failed while ", doing, ": ",
                                             cudaGetErrorString(error))));
}

Gpu::Use::Use(const Gpu& gpu) : ordinal_(gpu.ordinal()) {
  Check(cudaGetDevice(&previous_), "choosing the GPU");
  if (previous_ == ordinal_) return;
  // Going back to GPU 0, a new thread's default, would start a context there.
  if (!ThreadHasContext()) previous_ = ordinal_;
  Check(cudaSetDevice(ordinal_), "choosing the GPU");
}

Gpu::Use::~Use() {
  if (previous_ != ordinal_ && cudaSetDevice(previous_) != cudaSuccess)
    cudaGetLastError();
}

Gpu::Gpu(int ordinal, const DeviceKernels& kernels)
    : ordinal_(ordinal), kernels_(kernels) {
  Check(cudaDeviceGetAttribute(&multiprocessors_,
                               cudaDevAttrMultiProcessorCount, ordinal),
        "asking about the GPU");
  Check(cudaDeviceGetAttribute(&generation_, cudaDevAttrComputeCapabilityMajor,
                               ordinal),
        "asking about the GPU");
}

absl::StatusOr<Gpu*> Gpu::Current(const DeviceKernels& kernels) {
  static absl::NoDestructor<std::map<int, Gpu>> gpus;
  static std::mutex mutex;
  int count = 0;
  if (const cudaError_t error = cudaGetDeviceCount(&count);
      error != cudaSuccess) {
    cudaGetLastError();
    return absl::UnavailableError(absl::StrCat(
        "the backend \"cuda\" needs an NVIDIA GPU and a driver for CUDA 13, "
        "but found ",
        error == cudaErrorNoDevice ? "no GPU" : "no such driver", " (",
        cudaGetErrorString(error), ")"));
  }
  return CatchFailures([&]() -> absl::StatusOr<Gpu*> {
    int ordinal = 0;
    Check(cudaGetDevice(&ordinal), "choosing the GPU");
    const std::lock_guard lock(mutex);
    Gpu& gpu = gpus->try_emplace(ordinal, Gpu(ordinal, kernels)).first->second;
    if (gpu.generation() >= kOldestGeneration) return &gpu;
    return absl::UnavailableError(absl::StrCat(
        "the backend \"cuda\" needs compute capability ", kOldestGeneration,
        ".0 or more, but GPU ", ordinal, " has ", gpu.generation(), ".x"));
  });
}

void* Gpu::Allocate(int64_t bytes) {
  const Use use(*this);
  void* memory = BorrowMemory(ordinal_, bytes);
  if (memory != nullptr) return memory;
  const RelaxedCapture relaxed;
  Check(cudaMalloc(&memory, bytes),
        absl::StrCat("allocating ", CeilDiv(bytes, 1 << 20), " MiB"));
  return memory;
}

void Gpu::Free(void* memory) noexcept {
  if (ReturnMemory(memory)) return;
  // There is nobody to tell. A broken GPU fails the next call too.
  CatchFailures([&] {
    const Use use(*this);
    const RelaxedCapture relaxed;
    Check(cudaFree(memory), "freeing");
    return absl::OkStatus();
  }).IgnoreError();
}

bool Gpu::Holds(const void* address) const {
  if (address == nullptr) return false;
  const Use use(*this);
  cudaPointerAttributes found{};
  Check(cudaPointerGetAttributes(&found, address), "asking about an address");
  if (found.type != cudaMemoryTypeDevice) {
    return found.type == cudaMemoryTypeManaged;
  }
  if (found.device == ordinal_) return true;
  throw DeviceFailure(Invalid("a tensor is on GPU ", found.device,
                              ", but the layer is on GPU ", ordinal_));
}

void Gpu::Transfer(const void* from, void* to, int64_t bytes) {
  Wait();
  CopyRuns(from, bytes, to, bytes, bytes, 1);
}

std::unique_ptr<Stream> Gpu::Open(void* handle) {
  return std::make_unique<GpuStream>(*this, static_cast<cudaStream_t>(handle));
}

void Gpu::Wait() const {
  const Use use(*this);
  Check(cudaDeviceSynchronize(), "waiting for the GPU");
}

void Gpu::CopyRuns(const void* from, int64_t from_pitch, void* to,
                   int64_t to_pitch, int64_t bytes, int64_t rows) const {
  if (bytes == 0 || rows == 0) return;
  const Use use(*this);
  Check(from_pitch == bytes && to_pitch == bytes
            ? cudaMemcpyAsync(to, from, rows * bytes, cudaMemcpyDefault,
                              cudaStreamPerThread)
            : cudaMemcpy2DAsync(to, to_pitch, from, from_pitch, bytes, rows,
                                cudaMemcpyDefault, cudaStreamPerThread),
        "copying");
  Check(cudaStreamSynchronize(cudaStreamPerThread), "copying");
}

void Gpu::Clear(void* memory, int64_t bytes) const {
  const Use use(*this);
  Check(cudaMemsetAsync(memory, 0, bytes, cudaStreamPerThread),
        "clearing memory");
  Check(cudaStreamSynchronize(cudaStreamPerThread), "clearing memory");
}

const Gpu& GpuOf(const Context& context) {
  return *static_cast<const Gpu*>(context.device());
}

cudaStream_t StreamOf(const Context& context) {
  return static_cast<const GpuStream*>(context.stream())->handle();
}

}  // namespace moe::cuda

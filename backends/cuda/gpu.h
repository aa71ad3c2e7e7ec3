// An NVIDIA GPU as a Device, on the CUDA runtime. Every call of the runtime
// goes through Check.

#ifndef BACKENDS_CUDA_GPU_H_
#define BACKENDS_CUDA_GPU_H_

#include <cstdint>
#include <memory>
#include <string_view>

#include "absl/status/statusor.h"
#include "cuda_runtime.h"
#include "moe/base/context.h"
#include "moe/device/accelerator.h"

namespace moe::cuda {

// Throws DeviceFailure, unless `error` is success. `doing` goes in the message.
void Check(cudaError_t error, std::string_view doing);

class Gpu final : public Accelerator {
 public:
  // Makes a GPU the thread's current one for as long as it lives.
  class Use {
   public:
    explicit Use(const Gpu& gpu);
    Use(const Use&) = delete;
    Use& operator=(const Use&) = delete;
    ~Use();

   private:
    int previous_ = 0;
    int ordinal_;
  };

  // The thread's current GPU, or why there is none that will do.
  static absl::StatusOr<Gpu*> Current(const DeviceKernels& kernels);

  void* Allocate(int64_t bytes) override;
  void Free(void* memory) noexcept override;
  bool Holds(const void* address) const override;
  void Transfer(const void* from, void* to, int64_t bytes) override;
  std::unique_ptr<Stream> Open(void* handle) override;
  const DeviceKernels& kernels() const override { return kernels_; }
  // recorder.cc
  std::unique_ptr<Recorder> NewRecorder() const override;
  // kernels/array_copy.cu.cc
  void ReadArray(Context& context, const ArrayView& values,
                 const ParameterSpec& spec, Tensor to) const override;

  // Waits for the work on every stream.
  void Wait() const;
  // These two are for memory that no queued work uses, and return when done.
  // Copies `rows` runs of `bytes`, in either direction.
  void CopyRuns(const void* from, int64_t from_pitch, void* to,
                int64_t to_pitch, int64_t bytes, int64_t rows) const;
  void Clear(void* memory, int64_t bytes) const;

  int ordinal() const { return ordinal_; }
  int multiprocessors() const { return multiprocessors_; }
  // The major part of the compute capability: 8 is Ampere, and 9 Hopper.
  int generation() const { return generation_; }

 private:
  Gpu(int ordinal, const DeviceKernels& kernels);

  int ordinal_;
  int multiprocessors_ = 0;
  int generation_ = 0;
  const DeviceKernels& kernels_;
};

// Both are for a GPU's context.
const Gpu& GpuOf(const Context& context);
cudaStream_t StreamOf(const Context& context);

}  // namespace moe::cuda

#endif  // BACKENDS_CUDA_GPU_H_

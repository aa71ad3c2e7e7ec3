#include "moe/base/context.h"

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <memory>
#include <mutex>
#include <utility>

#include "absl/base/no_destructor.h"
#include "moe/base/status.h"
#include "moe/base/thread_pool.h"

namespace moe {
namespace {

class HostStream final : public Stream {
 public:
  void Copy(ConstTensor from, Tensor to) override {
    for (int64_t row = 0; row < to.rows; ++row)
      Copy(from.At(row), to.At(row), to.cols * SizeOf(to.type));
  }
  void Copy(const void* from, void* to, int64_t bytes) override {
    if (bytes > 0) std::memcpy(to, from, bytes);
  }
  void FillWithZeros(Tensor tensor) override {
    for (int64_t row = 0; row < tensor.rows && tensor.cols > 0; ++row)
      std::memset(tensor.At(row), 0, tensor.cols * SizeOf(tensor.type));
  }
  void Wait() override {}
  bool Capturing() const override { return false; }
};

}  // namespace

Context::Context(int threads)
    : executor_(std::make_shared<ThreadPool>(threads)) {}

Stream* Context::stream() const {
  static absl::NoDestructor<HostStream> host;
  return stream_ == nullptr ? host.get() : stream_.get();
}

Context& Context::On(Device* device) {
  if (device == this->device()) return *this;
  if (this->device() != nullptr) return host_->On(device);
  auto found = std::ranges::find_if(on_devices_, [&](const auto& context) {
    return context->device() == device && context->handle_ == handle_;
  });
  if (found == on_devices_.end()) {
    auto context = std::make_unique<Context>(executor_);
    context->scratch_ = Arena(device);
    context->handle_ = handle_;
    context->stream_ = device->Open(handle_);
    found = on_devices_.insert(found, std::move(context));
  }
  (*found)->host_ = this;  // This context may have moved.
  return **found;
}

void Context::ForRanges(
    int64_t count, int64_t cost,
    absl::FunctionRef<void(int64_t, int64_t, int)> body) const {
  constexpr int64_t kTaskCost = 16 << 10;  // A few microseconds.
  constexpr int64_t kTasksPerWorker = 8;
  const int64_t tasks = std::min(
      {count, CeilDiv(count * cost, kTaskCost), kTasksPerWorker * workers()});
  if (tasks == 1) {
    body(0, count, 0);
    return;
  }
  executor_->Run(tasks, [&](int64_t task, int worker) {
    body(count * task / tasks, count * (task + 1) / tasks, worker);
  });
}

absl::Status Context::TryTasks(
    int64_t count, absl::FunctionRef<absl::Status(int64_t, int)> task) const {
  std::mutex mutex;
  std::atomic<int64_t> first_failure = count;
  absl::Status result;
  executor_->Run(count, [&](int64_t index, int worker) {
    if (index > first_failure) return;
    absl::Status status = CatchFailures([&] { return task(index, worker); });
    if (status.ok()) return;
    const std::lock_guard lock(mutex);
    if (index < first_failure) {
      first_failure = index;
      result = std::move(status);
    }
  });
  return result;
}

}  // namespace moe

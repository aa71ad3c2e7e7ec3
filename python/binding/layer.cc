#include "python/binding/layer.h"

#include <algorithm>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <shared_mutex>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "moe/base/status.h"
#include "moe/base/system.h"
#include "python/binding/queue.h"
#include "python/binding/threads.h"

namespace moe::python {
namespace {

Trainer Frozen(MoELayer layer) {
  std::vector<std::string> names = layer.parameters().TrainableNames();
  return Take(Trainer::Create(std::move(layer), {}, std::move(names)));
}

Queue* QueueFor(const MoELayer& layer, std::optional<uintptr_t> stream) {
  if (!stream) return nullptr;
  if (layer.device() == nullptr) {
    Check(Invalid("the backend \"", layer.config().backend.type,
                  "\" works in main memory, and takes no CUDA tensors"));
  }
  return &Queue::Of(*layer.device(), *stream);
}

Context& ThreadsFor(const MoELayer& layer, int host_threads) {
  return host_threads > 0 ? HostThreads(host_threads)
                          : OwnThreads(layer.config().backend.threads);
}

}  // namespace

Layer::Layer(MoELayer layer, std::vector<Borrower> borrowers)
    : trainer_(Frozen(std::move(layer))), borrowers_(std::move(borrowers)) {}
Layer::Layer(Trainer trainer) : trainer_(std::move(trainer)) {}

std::shared_mutex& Layer::mutex() {
  if (std::exchange(forks_, ForkCount()) != ForkCount()) {
    // A thread that the fork left behind may hold the old one for ever.
    std::ignore = mutex_.release();
    mutex_ = std::make_unique<std::shared_mutex>();
  }
  return *mutex_;
}

Call::Call(Layer& layer, Access access, int host_threads, Queue* queue)
    : mutex_(layer.mutex()),
      queue_(queue),
      queueing_(queue == nullptr ? std::unique_lock<std::mutex>()
                                 : std::unique_lock(queue->mutex())),
      trainer_(layer.trainer_),
      context_(queue == nullptr ? ThreadsFor(layer.layer(), host_threads)
                                : queue->context()),
      scope_(context_.scratch()) {
  if (access == kRead) {
    reading_ = std::shared_lock(mutex_);
  } else {
    writing_ = std::unique_lock(mutex_);
  }
}

Call::Call(Layer& layer, const Loan& loan)
    : Call(layer, layer.borrowers_.empty() ? kRead : kWrite, std::get<1>(loan),
           QueueFor(layer.layer(), std::get<2>(loan))) {
  const std::vector<Array>& arrays = std::get<0>(loan);
  CheckShape("the list of weights", {{std::ssize(arrays)}},
             {{std::ssize(layer.borrowers_)}});
  if (queue_ != nullptr) {
    side().scratch().set_capturing(capturing());
    device_scope_.emplace(side().scratch());
  }
  borrowers_ = layer.borrowers_;
  for (size_t i = 0; i < arrays.size(); ++i) {
    const auto [parameter, interleaved] = borrowers_[i];
    const ParameterSpec& spec = parameter->spec();
    CheckShape(spec.name, {arrays[i].shape_ptr(), arrays[i].ndim()},
               spec.shape);
    const bool on_gpu = arrays[i].device_type() != nb::device::cpu::value;
    if (arrays[i].data() == nullptr || on_gpu != (queue_ != nullptr)) {
      Check(Invalid(spec.name,
                    " was freed or moved: shard or move only whole layers, "
                    "between steps"));
    }
    Check(
        parameter->Borrow(context_, ViewOf(spec.name, arrays[i], interleaved)));
  }
}

Call::~Call() {
  for (const Borrower& borrower : borrowers_) borrower.parameter->Release();
}

Batch Call::BatchOf(const Input& x, const Flat<uint8_t>& mask,
                    const Flat<int32_t>& token_ids) const {
  Batch batch{ReadRows("the input", x, scratch()), SpanOf(mask),
              SpanOf(token_ids)};
  if (x.ndim() < 3 || batch.x.rows == 0) return batch;
  const int64_t length = x.shape_ptr()[x.ndim() - 2];
  const auto offsets = scratch().Allocate<int64_t>(batch.x.rows / length + 1);
  for (int64_t i = 0; i < std::ssize(offsets); ++i) offsets[i] = i * length;
  batch.sequence_offsets = offsets;
  return batch;
}

Batch WithSeed(Batch batch, int64_t seed) {
  batch.mode = seed < 0 ? Mode::kInference : Mode::kTraining;
  batch.random_counter = std::max<int64_t>(seed, 0);
  return batch;
}

}  // namespace moe::python

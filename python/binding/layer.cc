#include "python/binding/layer.h"

#include <algorithm>
#include <cstdint>
#include <memory>
#include <mutex>
#include <shared_mutex>
#include <span>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "python/binding/queue.h"
#include "python/binding/threads.h"

namespace moe::python {
namespace {

Trainer Frozen(MoELayer layer) {
  std::vector<std::string> names = layer.parameters().TrainableNames();
  return Take(Trainer::Create(std::move(layer), {}, std::move(names)));
}

}  // namespace

Layer::Layer(MoELayer layer) : trainer_(Frozen(std::move(layer))) {}
Layer::Layer(Trainer trainer) : trainer_(std::move(trainer)) {}

std::shared_mutex& Layer::mutex() {
  if (std::exchange(forks_, Forks()) != Forks()) {
    // A thread that the fork left behind may hold the old one for ever.
    std::ignore = mutex_.release();
    mutex_ = std::make_unique<std::shared_mutex>();
  }
  return *mutex_;
}

Call::Call(Layer& layer, Access access, int host_threads)
    : mutex_(layer.mutex()),
      trainer_(layer.trainer_),
      context_(host_threads > 0
                   ? HostThreads(host_threads)
                   : OwnThreads(layer.layer().config().backend.threads)),
      scope_(context_.scratch()) {
  Lock(access);
}

Call::Call(Layer& layer, Access access, Queue& queue)
    : mutex_(layer.mutex()),
      queueing_(queue.mutex()),
      trainer_(layer.trainer_),
      context_(queue.context()),
      scope_(context_.scratch()) {
  Lock(access);
}

void Call::Lock(Access access) {
  if (access == kRead) {
    reading_ = std::shared_lock(mutex_);
  } else {
    writing_ = std::unique_lock(mutex_);
  }
}

Batch Call::BatchOf(const Input& x, const Flat<uint8_t>& mask,
                    const Flat<int32_t>& token_ids) const {
  return BatchOf(ReadRows("the input", x, scratch()), {x.shape_ptr(), x.ndim()},
                 mask, token_ids);
}

Batch Call::BatchOf(ConstTensor rows, std::span<const int64_t> shape,
                    const Flat<uint8_t>& mask,
                    const Flat<int32_t>& token_ids) const {
  Batch batch{rows, SpanOf(mask), SpanOf(token_ids)};
  if (shape.size() < 3 || rows.rows == 0) return batch;
  const int64_t length = shape[shape.size() - 2];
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

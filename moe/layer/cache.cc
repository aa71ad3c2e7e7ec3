#include "moe/layer/cache.h"

#include <cstdint>
#include <span>

#include "moe/base/device.h"

namespace moe {

const Routing& Cache::routing() const {
  FetchRouting();
  return routing_;
}

const Routing& Cache::choices() const {
  FetchRouting();
  return choices_;
}

ConstTensor Cache::logits() const {
  const ConstTensor remote = device_logits();
  if (!logits_.present() && remote.present()) {
    const int64_t count = remote.rows * remote.stride;
    logits_ = remote;
    logits_.data = Fetch(std::span(remote.Row(0), count)).data();
  }
  return logits_;
}

void Cache::Clear(Device* device, bool captured) {
  pass_ = Pass::kNone;
  routing_ = {};
  choices_ = {};
  logits_ = {};
  real_batch_ = {};
  padding_ = {};
  routed_ = {};
  if (captured) saved_.arena().Pin();
  saved_.Clear();
  fetched_.Reset();
  if (saved_.arena().device() != device) {
    saved_.arena() = Arena(device);
    if (captured) saved_.arena().Pin();
  }
}

template <typename T>
std::span<T> Cache::Fetch(std::span<const T> remote) const {
  const std::span<T> copy = fetched_.Allocate<T>(std::ssize(remote));
  saved_.arena().device()->Transfer(remote.data(), copy.data(),
                                    remote.size_bytes());
  return copy;
}

void Cache::FetchRouting() const {
  const SlotRouting& remote = device_routing();
  if (remote.slots == 0 || !routing_.offsets.empty()) return;
  const std::span<int32_t> experts = Fetch(remote.experts);
  const std::span<float> weights = Fetch(remote.weights);
  const auto offsets = fetched_.Allocate<int64_t>(real_tokens() + 1);
  int64_t used = offsets[0] = 0;
  for (int64_t i = 0; i < std::ssize(experts); ++i) {
    if (experts[i] >= 0 && experts[i] < experts_) {
      experts[used] = experts[i];
      weights[used++] = weights[i];
    }
    offsets[i / remote.slots + 1] = used;
  }
  routing_ = choices_ = padding_.WithPadding(
      {offsets, experts.first(used), weights.first(used)}, fetched_);
}

}  // namespace moe

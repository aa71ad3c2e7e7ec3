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
  if (remote.present() && (captured_ || !logits_.present())) {
    fetched_logits_.Reset();
    logits_ = remote;
    logits_.data = Fetch(std::span(remote.Row(0), remote.rows * remote.stride),
                         fetched_logits_)
                       .data();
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
  captured_ = captured;
  if (saved_.arena().device() != device) saved_.arena() = Arena(device);
  saved_.arena().set_capturing(captured);
  saved_.Clear();
}

template <typename T>
std::span<const T> Cache::Fetch(std::span<const T> values, Arena& arena) const {
  Device* device = saved_.arena().device();
  if (device == nullptr) return values;
  const std::span<T> copy = arena.Allocate<T>(std::ssize(values));
  device->Transfer(values.data(), copy.data(), values.size_bytes());
  return copy;
}

void Cache::FetchRouting() const {
  const SlotRouting& remote = device_routing();
  if (remote.slots == 0 || !(captured_ || routing_.offsets.empty())) return;
  Arena& arena = fetched_routing_;
  arena.Reset();
  const SlotRouting near = {remote.slots, Fetch(remote.experts, arena),
                            Fetch(remote.weights, arena)};
  routing_ = choices_ =
      padding_.WithPadding(near.ToRouting(experts_, arena), arena);
}

}  // namespace moe

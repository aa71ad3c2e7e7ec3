#include "moe/layer/cache.h"

#include <cstdint>
#include <span>
#include <vector>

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
    Fetch(std::span(remote.Row(0), remote.rows * remote.stride),
          fetched_logits_);
    logits_ = remote;
    logits_.data = fetched_logits_.data();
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
void Cache::Fetch(std::span<const T> remote, std::vector<T>& copy) const {
  copy.resize(remote.size());
  saved_.arena().device()->Transfer(remote.data(), copy.data(),
                                    remote.size_bytes());
}

void Cache::FetchRouting() const {
  const SlotRouting& remote = device_routing();
  if (remote.slots == 0 || !(captured_ || routing_.offsets.empty())) return;
  auto& [offsets, experts, weights] = fetched_routing_;
  Fetch(remote.experts, experts);
  Fetch(remote.weights, weights);
  offsets.assign(real_tokens() + 1, 0);
  int64_t used = 0;
  for (int64_t i = 0; i < std::ssize(experts); ++i) {
    if (experts[i] >= 0 && experts[i] < experts_) {
      experts[used] = experts[i];
      weights[used++] = weights[i];
    }
    offsets[i / remote.slots + 1] = used;
  }
  experts.resize(used);
  weights.resize(used);
  padded_offsets_.Reset();
  routing_ = choices_ = padding_.WithPadding(fetched_routing_, padded_offsets_);
}

}  // namespace moe

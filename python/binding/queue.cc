#include "python/binding/queue.h"

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <utility>

#include "absl/base/no_destructor.h"

namespace moe::python {
namespace {

auto& Queues() {
  static absl::NoDestructor<std::map<std::pair<Device*, uintptr_t>, Queue>> all;
  return *all;
}

}  // namespace

Queue& Queue::Of(Device& device, uintptr_t stream) {
  return Queues().try_emplace({&device, stream}, stream).first->second;
}

void Queue::FreeSpareCaches() {
  for (auto& [key, queue] : Queues()) {
    // Freeing may run Python, which may end a tape, so the lock goes first.
    decltype(queue.spare_) spare;
    const std::lock_guard lock(queue.spare_mutex_);
    spare.swap(queue.spare_);
  }
}

std::unique_ptr<Cache> Queue::TakeCache(Cache::Keep keep) {
  const std::lock_guard lock(spare_mutex_);
  auto& spare = spare_[keep];
  if (spare.empty()) return std::make_unique<Cache>(keep);
  std::unique_ptr<Cache> cache = std::move(spare.back());
  spare.pop_back();
  return cache;
}

void Queue::GiveBack(Cache::Keep keep, std::unique_ptr<Cache> cache) {
  const std::lock_guard lock(spare_mutex_);
  spare_[keep].push_back(std::move(cache));
}

}  // namespace moe::python

// Memory for the experts of a model that stay in their files until a pass needs
// them. All its layers share one:
//
//   const auto cache = std::make_shared<ExpertCache>(8LL << 30);
//   MOE_ASSIGN_OR_RETURN(MoELayer layer, stored.Page(stored.config, cache));
//
// When it is full, the expert with the smallest share of its layer's recent
// tokens makes room. Safe from many threads.

#ifndef MOE_WEIGHTS_EXPERT_CACHE_H_
#define MOE_WEIGHTS_EXPERT_CACHE_H_

#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "moe/base/context.h"
#include "moe/weights/storage.h"

namespace moe {

// Each of an expert's matrices counts by itself, once for each pass over it.
struct PagingCounts {
  int64_t hits = 0;
  int64_t misses = 0;
  int64_t bytes_read = 0;
  int64_t bytes_resident = 0;
};

// One matrix of each of a layer's experts, as its backend stores them.
struct PagedGroups {
  struct Wanted {
    int64_t group;
    std::byte* memory;
  };

  int64_t groups;
  int64_t group_bytes;
  std::function<absl::Status(Context&, std::span<const Wanted>)> load;
  // Starts to read a group in the background. May be empty.
  std::function<void(int64_t group)> read_ahead;
};

class ExpertCache : public std::enable_shared_from_this<ExpertCache> {
 public:
  static constexpr int64_t kUnlimited = INT64_MAX;

  // Memory is taken as it is needed, up to `bytes`.
  explicit ExpertCache(int64_t bytes) : limit_(bytes) {}

  // For backends. Refused if the limit would not hold one matrix of each size.
  absl::StatusOr<std::unique_ptr<Pager>> Add(PagedGroups matrix);

  int64_t limit() const { return limit_; }
  PagingCounts counts() const;

 private:
  class Stack;
  // A part of a larger allocation, which lasts as long as any of its parts.
  using Slot = std::shared_ptr<std::byte>;

  // The rest need the mutex.

  // The bytes of one matrix of each size.
  int64_t LeastBytes() const;
  // How many matrices of that size may be in memory.
  int64_t Capacity(int64_t group_bytes) const;
  // Null if each slot is in use, or its expert has more than `most_share`.
  Slot TakeSlot(Stack& stack, float most_share);

  const int64_t limit_;
  mutable std::mutex mutex_;
  std::condition_variable released_;
  std::vector<Stack*> stacks_;
  PagingCounts counts_;
};

}  // namespace moe

#endif  // MOE_WEIGHTS_EXPERT_CACHE_H_

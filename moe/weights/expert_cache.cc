#include "moe/weights/expert_cache.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <tuple>
#include <utility>
#include <vector>

#include "moe/base/buffer.h"
#include "moe/base/memory.h"
#include "moe/base/status.h"

namespace moe {
namespace {

// Slots are allocated together, so that they lie on huge pages.
constexpr int64_t kChunkBytes = 32 << 20;
// A wave ends after this much reading, and is computed while the disk goes on.
constexpr int64_t kWaveBytes = 8 << 20;
constexpr int64_t kReadAheadBytes = 64 << 20;
// An expert's share is a mean over about this many tokens.
constexpr float kRecentTokens = 32;

bool IsBusy(std::span<const int64_t> offsets, int64_t group) {
  return offsets[group] < offsets[group + 1];
}

}  // namespace

// The cache's mutex guards all that changes here.
class ExpertCache::Stack final : public Pager {
 public:
  struct Entry {
    Slot slot;
    float share = 0;
    int users = 0;
    bool loaded = false;
  };

  Stack(std::shared_ptr<ExpertCache> cache, PagedGroups matrix)
      : cache_(std::move(cache)),
        matrix_(std::move(matrix)),
        entries_(matrix_.groups) {}
  Stack(const Stack&) = delete;
  Stack& operator=(const Stack&) = delete;
  ~Stack() override {
    const std::lock_guard lock(cache_->mutex_);
    std::erase(cache_->stacks_, this);
    cache_->released_.notify_all();
  }

  absl::Status ForEachWave(
      Context& context, std::span<const int64_t> offsets,
      absl::FunctionRef<void(int64_t, int64_t)> use) override {
    const Arena::Scope scope(context.scratch());
    const std::span<const int64_t> absent = Begin(context, offsets);
    const auto room =
        context.scratch().Allocate<PagedGroups::Wanted>(matrix_.groups);
    size_t announced = 0;
    for (int64_t first = 0; first < matrix_.groups;) {
      const size_t horizon = std::ranges::lower_bound(absent, first) -
                             absent.begin() +
                             CeilDiv(kReadAheadBytes, matrix_.group_bytes);
      for (; announced < std::min(horizon, absent.size()); ++announced) {
        if (matrix_.read_ahead) matrix_.read_ahead(absent[announced]);
      }
      Wave wave(*this, offsets, first);
      MOE_RETURN_IF_ERROR(wave.Load(context, room));
      use(first, wave.end());
      first = wave.end();
    }
    return absl::OkStatus();
  }

  const std::byte* Group(int64_t group) const override {
    return entries_[group].slot.get();
  }

  bool Resident(int64_t group) const override {
    const std::lock_guard lock(cache_->mutex_);
    return entries_[group].loaded;
  }

  int64_t groups() const { return matrix_.groups; }
  int64_t group_bytes() const { return matrix_.group_bytes; }
  int64_t filled() const { return filled_; }
  int64_t slots() const { return filled_ + std::ssize(spare_); }

  void Allocate(int64_t most) {
    const int64_t stride = RoundUp(group_bytes(), kCacheLine);
    const int64_t count =
        std::min({most, groups() - slots(), CeilDiv(kChunkBytes, stride)});
    const auto chunk = std::make_shared<Buffer>(count * stride);
    for (int64_t i = count - 1; i >= 0; --i)
      spare_.emplace_back(chunk, chunk->As<std::byte>() + i * stride);
  }

  // Null if there is none.
  Slot TakeSpare() {
    if (spare_.empty()) return nullptr;
    Slot slot = std::move(spare_.back());
    spare_.pop_back();
    return slot;
  }

  // Null if none can make room.
  Entry* LeastUsed() {
    Entry* least = nullptr;
    for (Entry& entry : entries_) {
      if (entry.slot && entry.users == 0 &&
          (least == nullptr || entry.share < least->share))
        least = &entry;
    }
    return least;
  }

  Slot Evict(Entry& entry) {
    --filled_;
    entry.loaded = false;
    return std::move(entry.slot);
  }

  void FreeIdleSlots() {
    spare_.clear();
    for (Entry& entry : entries_) {
      if (entry.slot && entry.users == 0) Evict(entry);
    }
  }

 private:
  // Keeps the busy groups of a range in memory while it lives.
  class Wave {
   public:
    Wave(Stack& stack, std::span<const int64_t> offsets, int64_t first)
        : stack_(stack),
          cache_(*stack.cache_),
          offsets_(offsets),
          first_(first),
          end_(first) {}
    Wave(const Wave&) = delete;
    Wave& operator=(const Wave&) = delete;
    ~Wave() {
      const std::lock_guard lock(cache_.mutex_);
      for (int64_t group = first_; group < end_; ++group) {
        if (!IsBusy(offsets_, group)) continue;
        Entry& entry = stack_.entries_[group];
        if (!entry.loaded) stack_.spare_.push_back(stack_.Evict(entry));
        --entry.users;
      }
      cache_.released_.notify_all();
    }

    int64_t end() const { return end_; }

    absl::Status Load(Context& context, std::span<PagedGroups::Wanted> room) {
      const auto wanted = room.first(Claim(room));
      if (wanted.empty()) return absl::OkStatus();
      MOE_RETURN_IF_ERROR(stack_.matrix_.load(context, wanted));
      const std::lock_guard lock(cache_.mutex_);
      for (const auto& [group, memory] : wanted)
        stack_.entries_[group].loaded = true;
      cache_.counts_.misses += std::ssize(wanted);
      cache_.counts_.bytes_read += std::ssize(wanted) * stack_.group_bytes();
      cache_.released_.notify_all();
      return absl::OkStatus();
    }

   private:
    // Returns how many groups must be loaded. It waits for other threads only
    // while it holds nothing, so they cannot be waiting for it.
    int64_t Claim(std::span<PagedGroups::Wanted> wanted) {
      std::unique_lock lock(cache_.mutex_);
      int64_t count = 0;
      bool holds = false;
      while (end_ < stack_.groups()) {
        Entry& entry = stack_.entries_[end_];
        if (!IsBusy(offsets_, end_)) {
          ++end_;
          continue;
        }
        // Rather than push out a busier expert, a wave ends, and frees its own.
        const float most_share = holds ? entry.share : INFINITY;
        if (entry.loaded) {
          ++cache_.counts_.hits;
        } else if (count * stack_.group_bytes() < kWaveBytes && !entry.slot &&
                   (entry.slot = cache_.TakeSlot(stack_, most_share))) {
          ++stack_.filled_;
          wanted[count++] = {end_, entry.slot.get()};
        } else if (holds) {
          break;
        } else {
          cache_.released_.wait(lock);
          continue;
        }
        ++entry.users;
        holds = true;
        ++end_;
      }
      return count;
    }

    Stack& stack_;
    ExpertCache& cache_;
    std::span<const int64_t> offsets_;
    int64_t first_;
    int64_t end_;
  };

  // Updates the shares, and lists the busy groups that are not in memory.
  std::span<const int64_t> Begin(Context& context,
                                 std::span<const int64_t> offsets) {
    const auto absent = context.scratch().Allocate<int64_t>(groups());
    const auto rows = static_cast<float>(offsets.back() - offsets.front());
    if (rows == 0) return {};
    int64_t tokens = 0;  // At least.
    for (int64_t group = 0; group < groups(); ++group)
      tokens = std::max(tokens, offsets[group + 1] - offsets[group]);
    const std::lock_guard lock(cache_->mutex_);
    const float weight = std::min(static_cast<float>(tokens), kRecentTokens);
    history_ = std::min(history_, kRecentTokens) + weight;
    int64_t count = 0;
    for (int64_t group = 0; group < groups(); ++group) {
      Entry& entry = entries_[group];
      const auto own = static_cast<float>(offsets[group + 1] - offsets[group]);
      entry.share += (own / rows - entry.share) * weight / history_;
      if (own > 0 && !entry.slot) absent[count++] = group;
    }
    return absent.first(count);
  }

  std::shared_ptr<ExpertCache> cache_;
  PagedGroups matrix_;
  std::vector<Entry> entries_;
  std::vector<Slot> spare_;
  int64_t filled_ = 0;  // Entries that have a slot.
  float history_ = 0;   // How many tokens the shares stand for.
};

absl::StatusOr<std::unique_ptr<Pager>> ExpertCache::Add(PagedGroups matrix) {
  auto stack = std::make_unique<Stack>(shared_from_this(), std::move(matrix));
  const std::lock_guard lock(mutex_);
  stacks_.push_back(stack.get());
  if (const int64_t least = LeastBytes(); least > limit_) {
    stacks_.pop_back();
    return Invalid("the memory for experts is ", BytesText(limit_),
                   ", but must be at least ", BytesText(least));
  }
  // The others may hold more than is now their part.
  if (Capacity(stack->group_bytes()) != kUnlimited) {
    for (Stack* other : stacks_) other->FreeIdleSlots();
  }
  return stack;
}

PagingCounts ExpertCache::counts() const {
  const std::lock_guard lock(mutex_);
  PagingCounts counts = counts_;
  for (const Stack* stack : stacks_)
    counts.bytes_resident += stack->filled() * stack->group_bytes();
  return counts;
}

int64_t ExpertCache::LeastBytes() const {
  int64_t bytes = 0;
  for (const Stack* stack : stacks_) {
    if (stack ==
        *std::ranges::find(stacks_, stack->group_bytes(), &Stack::group_bytes))
      bytes += stack->group_bytes();
  }
  return bytes;
}

// Every size gets one slot, and the same fraction of the further ones.
int64_t ExpertCache::Capacity(int64_t group_bytes) const {
  int64_t total = 0;
  int64_t groups = 0;
  for (const Stack* stack : stacks_) {
    total += stack->groups() * stack->group_bytes();
    if (stack->group_bytes() == group_bytes) groups += stack->groups();
  }
  if (total <= limit_) return kUnlimited;
  const int64_t least = LeastBytes();
  return 1 + (groups - 1) * (limit_ - least) / (total - least);
}

ExpertCache::Slot ExpertCache::TakeSlot(Stack& stack, float most_share) {
  if (Slot slot = stack.TakeSpare()) return slot;
  const auto alike = [&](const Stack* other) {
    return other->group_bytes() == stack.group_bytes();
  };
  int64_t room = Capacity(stack.group_bytes());
  for (const Stack* other : stacks_) room -= alike(other) ? other->slots() : 0;
  if (room > 0) {
    stack.Allocate(room);
    return stack.TakeSpare();
  }
  Stack* owner = nullptr;
  Stack::Entry* victim = nullptr;
  for (Stack* other : stacks_) {
    if (!alike(other)) continue;
    if (Slot slot = other->TakeSpare()) return slot;
    Stack::Entry* least = other->LeastUsed();
    if (least != nullptr && (victim == nullptr || least->share < victim->share))
      std::tie(owner, victim) = std::pair(other, least);
  }
  if (victim == nullptr || victim->share > most_share) return nullptr;
  return owner->Evict(*victim);
}

}  // namespace moe

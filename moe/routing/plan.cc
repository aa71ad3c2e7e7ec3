#include "moe/routing/plan.h"

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <span>
#include <utility>

namespace moe {
namespace {

// Cuts the tokens into chunks. Each counts its experts, learns from the others'
// counts where its rows go, and then places them.
struct Sorter {
  int64_t FirstAssignment(int64_t token) const {
    return offsets.empty() ? token * slots : offsets[token];
  }

  // for_each(body) calls body(chunk) for every chunk.
  template <typename ForEach>
  Plan Sort(int64_t chunks, Arena& keep, Arena& scratch,
            const ForEach& for_each) const {
    const auto starts = keep.Allocate<int64_t>(expert_count + 1);
    const auto row_tokens = keep.Allocate<int32_t>(std::ssize(experts));
    const auto row_weights = keep.Allocate<float>(std::ssize(experts));
    const auto rows = keep.Allocate<int64_t>(std::ssize(experts));
    const Arena::Scope scope(scratch);
    const int64_t stride = RoundUp(expert_count, kCacheLine / sizeof(int64_t));
    const auto table = scratch.Allocate<int64_t>(chunks * stride);

    for_each([&](int64_t chunk) {
      const auto counts = table.subspan(chunk * stride, expert_count);
      std::ranges::fill(counts, 0);
      const int64_t first = FirstAssignment(tokens * chunk / chunks);
      const int64_t end = FirstAssignment(tokens * (chunk + 1) / chunks);
      for (const int32_t expert : experts.subspan(first, end - first)) {
        if (SlotRouting::IsUsed(expert, expert_count)) ++counts[expert];
      }
    });
    int64_t used = starts[0] = 0;
    for (int64_t expert = 0; expert < expert_count; starts[++expert] = used) {
      for (int64_t chunk = 0; chunk < chunks; ++chunk)
        used += std::exchange(table[chunk * stride + expert], used);
    }
    for_each([&](int64_t chunk) {
      const auto next = table.subspan(chunk * stride, expert_count);
      const int64_t end_token = tokens * (chunk + 1) / chunks;
      for (int64_t token = tokens * chunk / chunks; token < end_token;
           ++token) {
        const int64_t end = FirstAssignment(token + 1);
        for (int64_t i = FirstAssignment(token); i < end; ++i) {
          rows[i] = -1;
          if (!SlotRouting::IsUsed(experts[i], expert_count)) continue;
          const int64_t row = rows[i] = next[experts[i]]++;
          row_tokens[row] = static_cast<int32_t>(token);
          row_weights[row] = weights[i];
        }
      }
    });
    return {
        starts, row_tokens.first(used), row_weights.first(used), rows, offsets,
        slots};
  }

  Plan Sort(Context& context, Arena& keep) const {
    // Worth two rounds of the threads, and long beside the serial pass over the
    // counts.
    const int64_t shortest = std::max<int64_t>(4096, 8 * expert_count);
    const int64_t chunks = std::clamp<int64_t>(std::ssize(experts) / shortest,
                                               1, context.workers());
    return Sort(chunks, keep, context.scratch(), [&](const auto& body) {
      if (chunks == 1) return body(0);
      context.executor().Run(chunks, [&](int64_t chunk, int) { body(chunk); });
    });
  }

  int64_t tokens;
  std::span<const int64_t> offsets;  // Or else each token has `slots`.
  int64_t slots;
  std::span<const int32_t> experts;
  std::span<const float> weights;
  int64_t expert_count;
};

Sorter SorterOf(const Routing& routing, int64_t expert_count) {
  return {routing.tokens(), routing.offsets, 1,
          routing.experts,  routing.weights, expert_count};
}

}  // namespace

Plan Plan::FromRouting(Context& context, const Routing& routing,
                       int64_t expert_count, Arena& keep) {
  return SorterOf(routing, expert_count).Sort(context, keep);
}

Plan Plan::FromSlots(Context& context, const SlotRouting& routing,
                     int64_t expert_count, Arena& keep) {
  return Sorter{routing.tokens(), {},          routing.slots, routing.experts,
                routing.weights,  expert_count}
      .Sort(context, keep);
}

Plan Plan::FromRouting(const Routing& routing, int64_t expert_count,
                       Arena& arena) {
  return SorterOf(routing, expert_count)
      .Sort(1, arena, arena, [](const auto& body) { body(0); });
}

Plan Plan::Dense(int64_t token_count, Arena& arena) {
  if (arena.device() != nullptr) return {.row_bound = token_count};
  const std::span<int64_t> offsets = arena.Allocate<int64_t>(2);
  offsets[0] = 0;
  offsets[1] = token_count;
  return Plan{offsets}.RowsAsTokens(arena);
}

Plan Plan::Groups(int64_t first, int64_t count) const {
  Plan part = *this;
  part.offsets = offsets.subspan(first, count + 1);
  return part;
}

Plan Plan::Unweighted() const {
  Plan plan = *this;
  plan.weights = {};
  return plan;
}

Plan Plan::RowsAsTokens(Arena& arena) const {
  if (arena.device() != nullptr)
    return {.offsets = offsets, .row_bound = rows()};
  const std::span<int32_t> numbers = arena.Allocate<int32_t>(rows());
  std::iota(numbers.begin(), numbers.end(), 0);
  return {offsets, numbers};
}

}  // namespace moe

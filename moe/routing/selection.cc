#include "moe/routing/selection.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <numeric>
#include <span>

#include "moe/simd/top_k.h"

namespace moe {

void RouterInput::ForEachToken(
    Context& context,
    absl::FunctionRef<void(int64_t, std::span<float>)> body) const {
  constexpr int64_t kPassesOverRow = 16;  // A guess at a router's work.
  const Arena::Scope scope(context.scratch());
  const PerWorker<float> rows(context, experts());
  context.ForRanges(tokens(), kPassesOverRow * experts(),
                    [&](int64_t begin, int64_t end, int worker) {
                      for (int64_t token = begin; token < end; ++token) {
                        body(token, rows[worker]);
                      }
                    });
}

void RouterInput::ForEachDecodingStep(
    Context& context,
    absl::FunctionRef<void(std::span<const int64_t>)> body) const {
  const Arena::Scope scope(context.scratch());
  const auto step = context.scratch().Allocate<int64_t>(tokens());
  if (sequence_offsets.empty()) {
    std::iota(step.begin(), step.end(), 0);
    return body(step);
  }
  for (int64_t back = 1;; ++back) {
    size_t count = 0;
    for (int64_t s = 0; s < sequences(); ++s) {
      const int64_t token = sequence_offsets[s + 1] - back;
      if (token >= sequence_offsets[s]) step[count++] = token;
    }
    if (count == 0) return;
    body(step.first(count));
  }
}

Selection::Selection(int64_t tokens, int64_t experts, Arena& scratch)
    : width_(experts + 1),
      slots_(scratch.Allocate<int32_t>(tokens * width_)),
      counts_(scratch.Allocate<int32_t>(tokens)) {
  std::ranges::fill(counts_, 0);
}

void Selection::AddTopK(int64_t token, std::span<const float> values,
                        int64_t k) {
  int32_t& count = counts_[token];
  const std::span<int32_t> room = slots_.subspan(
      token * width_ + count, std::clamp<int64_t>(k, 0, width_ - count));
  count += std::ssize(TopK(values, room));
}

Routing Selection::ToRouting(Arena& arena) const {
  const int64_t tokens = std::ssize(counts_);
  const std::span<int64_t> offsets = arena.Allocate<int64_t>(tokens + 1);
  offsets[0] = 0;
  for (int64_t token = 0; token < tokens; ++token) {
    offsets[token + 1] = offsets[token] + counts_[token];
  }
  const std::span<int32_t> experts = arena.Allocate<int32_t>(offsets.back());
  for (int64_t token = 0; token < tokens; ++token) {
    std::ranges::copy(Of(token), experts.begin() + offsets[token]);
  }
  return {offsets, experts};
}

void SelectLargestLogits(Context& context, const RouterInput& input,
                         Selection& selection) {
  input.ForEachToken(context, [&](int64_t token, std::span<float>) {
    selection.AddTopK(token, input.LogitsOf(token), input.top_k);
  });
}

void Subtract(std::span<const float> a, std::span<const float> b,
              std::span<float> difference) {
  std::ranges::transform(a, b, difference.begin(), std::minus());
}

float NthLargest(std::span<float> values, int64_t n) {
  if (values.empty()) return NAN;
  const auto nth = values.begin() + std::min(n, std::ssize(values) - 1);
  std::ranges::nth_element(values, nth, [](float a, float b) {
    return a > b || (std::isnan(a) && !std::isnan(b));
  });
  return *nth;
}

uint64_t Cutoff(std::span<uint64_t> priorities, int64_t seats) {
  if (std::ssize(priorities) <= seats) return 0;
  const auto last_seated = priorities.end() - seats;
  std::ranges::nth_element(priorities, last_seated);
  return *last_seated;
}

}  // namespace moe

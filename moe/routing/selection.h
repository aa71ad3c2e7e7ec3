// What a router that makes its own choice reads, and what it writes.

#ifndef MOE_ROUTING_SELECTION_H_
#define MOE_ROUTING_SELECTION_H_

#include <bit>
#include <cmath>
#include <cstdint>
#include <ranges>
#include <span>

#include "absl/functional/function_ref.h"
#include "moe/base/arena.h"
#include "moe/base/context.h"
#include "moe/base/random.h"
#include "moe/base/tensor.h"
#include "moe/routing/batch.h"
#include "moe/routing/routing.h"

namespace moe {

// A row of an f32 tensor.
template <typename Void>
auto RowOf(BasicTensor<Void> tensor, int64_t row) {
  return std::span(tensor.Row(row), tensor.cols);
}

// A batch with its padding taken out. Tensors are f32.
struct RouterInput {
  int64_t tokens() const { return logits.rows; }
  int64_t experts() const { return logits.cols; }
  std::span<const float> LogitsOf(int64_t token) const {
    return RowOf(logits, token);
  }
  std::span<const float> ScoresOf(int64_t token) const {
    return RowOf(scores, token);
  }

  int64_t sequences() const { return SequencesIn(sequence_offsets); }
  // There may be none.
  auto TokensOf(int64_t sequence) const {
    return sequence_offsets.empty()
               ? std::views::iota(int64_t{0}, tokens())
               : std::views::iota(sequence_offsets[sequence],
                                  sequence_offsets[sequence + 1]);
  }

  // Calls `body` for every token, from several threads. `row` is scratch memory
  // with an element for each expert.
  void ForEachToken(
      Context& context,
      absl::FunctionRef<void(int64_t token, std::span<float> row)> body) const;

  // Calls `body`, on this thread, for each set of tokens that would be decoded
  // together: those equally far from the ends of their sequences or, if the
  // batch has no sequence offsets, all.
  void ForEachDecodingStep(
      Context& context,
      absl::FunctionRef<void(std::span<const int64_t> tokens)> body) const;

  ConstTensor logits;        // [T, E]
  ConstTensor scores;        // [T, E], by the router's Gating::score.
  ConstTensor extra_logits;  // [T, RouterTraits::extra_logits]
  // [E], if the router's Gating asks for one. It is not part of `scores`.
  std::span<const float> selection_bias;
  std::span<const int32_t> token_ids;  // [T], or empty.
  // Where each sequence starts, then T. Empty means one sequence.
  std::span<const int64_t> sequence_offsets;
  Mode mode = Mode::kInference;
  // The only source of randomness that gives the same routing when a pass is
  // repeated. It depends on the layer's seed and on Batch::random_counter.
  RandomKey key;
  int64_t top_k = 0;  // For this call, from 1 to E.

  ConstTensor x;  // [T, H], with RouterTraits::reads_input.
  // [T, rows], by the number that Router::Setup::AddProjection returned.
  std::span<const ConstTensor> projections;
  // [sequences, RouterTraits::state_size], as the pass found it.
  ConstTensor state;
  // Starts as a copy of `state`. What a forward pass leaves here goes to the
  // caller; what a backward pass writes is lost.
  Tensor next_state;
  // [E], with RouterTraits::reads_residency: 0 if the expert would have to be
  // read from a file.
  std::span<const uint8_t> resident;
};

// Collects each token's experts: any number, or none. Different threads may add
// to different tokens.
class Selection {
 public:
  Selection(int64_t tokens, int64_t experts, Arena& scratch);

  void Add(int64_t token, int32_t expert) {
    int32_t& count = counts_[token];
    if (count < width_) slots_[token * width_ + count++] = expert;
  }

  // Adds the indices of the `k` largest of `values`, as TopK orders them.
  void AddTopK(int64_t token, std::span<const float> values, int64_t k);

  // What has been added so far.
  std::span<const int32_t> Of(int64_t token) const {
    return slots_.subspan(token * width_, counts_[token]);
  }

  // With no weights. It has not been checked.
  Routing ToRouting(Arena& arena) const;

 private:
  // One more than E: a row that overflows keeps a repeat for the check to find.
  int64_t width_;
  std::span<int32_t> slots_;
  std::span<int32_t> counts_;
};

// Plain top-K, which is what several routers fall back on at inference.
void SelectLargestLogits(Context& context, const RouterInput& input,
                         Selection& selection);

// difference = a - b
void Subtract(std::span<const float> a, std::span<const float> b,
              std::span<float> difference);

// The value that `n` others are above, with NaN above everything; the smallest
// if there are too few, and NaN if there are none. Reorders `values`.
float NthLargest(std::span<float> values, int64_t n);

// Orders the tokens that compete for an expert: by the magnitude of `value`,
// with NaN above everything, and then the earlier token above the later.
inline uint64_t Priority(float value, int64_t token) {
  return uint64_t{std::bit_cast<uint32_t>(std::abs(value))} << 32 |
         ~static_cast<uint32_t>(token);
}

// The lowest priority that gets one of `seats`, of which there is at least one.
// Reorders `priorities`.
uint64_t Cutoff(std::span<uint64_t> priorities, int64_t seats);

}  // namespace moe

#endif  // MOE_ROUTING_SELECTION_H_

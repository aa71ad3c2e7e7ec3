// Tokens that are decoded together share their experts, so that fewer are read
// (Oncescu et al., "Opportunistic Expert Activation"). Each token's best few go
// into a pool, and each takes its best K of the pool.

#include <algorithm>
#include <cmath>

#include "moe/plugin/router.h"
#include "moe/simd/top_k.h"

namespace moe {
namespace {

class BatchAware final : public SelectingRouter {
 public:
  explicit BatchAware(Setup& setup)
      : keep_(setup.options.Int("keep", CeilDiv(setup.top_k, 2),
                                "experts that a token is sure of", {1})) {
    ReadTopKOptions(setup);
    traits_.looks_at_other_tokens = When::kAlways;
  }

  absl::Status Select(Context& context, const RouterInput& input,
                      Selection& selection) const override {
    const int64_t k = input.top_k, experts = input.experts();
    Arena& scratch = context.scratch();
    const Tensor merits =
        scratch.AllocateTensor(DType::kF32, input.tokens(), experts);
    const auto best = scratch.Allocate<int32_t>(input.tokens() * k);
    const auto pool = scratch.Allocate<bool>(experts);
    input.ForEachToken(context, [&](int64_t t, std::span<float>) {
      Merits(input, t, RowOf(merits, t));
      TopK(RowOf(merits, t), best.subspan(t * k, k));
    });
    input.ForEachDecodingStep(context, [&](std::span<const int64_t> tokens) {
      std::ranges::fill(pool, false);
      for (int64_t rank = 0; rank < k; ++rank) {
        if (rank >= keep_ && std::ranges::count(pool, true) >= k) break;
        for (const int64_t t : tokens) pool[best[t * k + rank]] = true;
      }
      for (const int64_t t : tokens) {
        const std::span<float> row = RowOf(merits, t);
        for (int e = 0; e < experts; ++e) row[e] = pool[e] ? row[e] : -INFINITY;
        // The pool may have fewer than K in the token's groups.
        const int64_t open = experts - std::ranges::count(row, -INFINITY);
        selection.AddTopK(t, row, std::min(k, open));
      }
    });
    return absl::OkStatus();
  }

 private:
  int64_t keep_;
};

MOE_REGISTER_ROUTER(BatchAware, "batch_aware",
                    "top-K among the experts that the batch needs anyway");

}  // namespace
}  // namespace moe

// Each expert takes the T * K / E tokens that score highest for it (Zhou et
// al., "Mixture-of-Experts with Expert Choice Routing"). Load is exactly even,
// and a token may get any number of experts, or none.
//
// That looks at later tokens, and in a batch of one every expert would take the
// token. So by default, at inference each token takes its own best K.

#include <algorithm>
#include <cstdint>
#include <span>

#include "moe/plugin/router.h"

namespace moe {
namespace {

// For each expert, the priority of the last token that it takes.
std::span<const uint64_t> Cutoffs(Context& context, const RouterInput& input) {
  const int64_t seats = CeilDiv(input.tokens() * input.top_k, input.experts());
  const auto cutoffs = context.scratch().Allocate<uint64_t>(input.experts());
  // Neighbours' scores share a cache line, so they are gathered together.
  constexpr int64_t kTogether = 8;
  const int64_t tokens = input.tokens();
  const PerWorker<uint64_t> queues(context, kTogether * tokens);
  context.ForRanges(
      input.experts(), 16 * tokens,
      [&](int64_t begin, int64_t end, int worker) {
        const std::span<uint64_t> queue = queues[worker];
        for (int64_t first = begin; first < end; first += kTogether) {
          const int64_t count = std::min(kTogether, end - first);
          for (int64_t token = 0; token < tokens; ++token) {
            const float* scores = &input.ScoresOf(token)[first];
            for (int64_t i = 0; i < count; ++i)
              queue[i * tokens + token] = Priority(scores[i], token);
          }
          for (int64_t i = 0; i < count; ++i)
            cutoffs[first + i] =
                Cutoff(queue.subspan(i * tokens, tokens), seats);
        }
      });
  return cutoffs;
}

class ExpertChoice final : public SelectingRouter {
 public:
  explicit ExpertChoice(Setup& setup)
      : experts_choose_(
            setup.options.Choice<When>("inference",
                                       {{"token_choice", When::kInTraining},
                                        {"expert_choice", When::kAlways}},
                                       "who chooses at inference")) {
    gating_.normalize = false;
    traits_.looks_at_other_tokens = experts_choose_;
  }

  absl::Status Select(Context& context, const RouterInput& input,
                      Selection& selection) const override {
    if (input.mode == Mode::kInference && experts_choose_ != When::kAlways) {
      SelectLargestLogits(context, input, selection);
      return absl::OkStatus();
    }
    const std::span<const uint64_t> cutoffs = Cutoffs(context, input);
    input.ForEachToken(context, [&](int64_t token, std::span<float>) {
      for (int32_t expert = 0; expert < input.experts(); ++expert) {
        if (Priority(input.ScoresOf(token)[expert], token) >= cutoffs[expert]) {
          selection.Add(token, expert);
        }
      }
    });
    return absl::OkStatus();
  }

 private:
  When experts_choose_;
};

MOE_REGISTER_ROUTER(ExpertChoice, "expert_choice",
                    "in training, each expert takes its best tokens; at "
                    "inference, each token its best experts");

}  // namespace
}  // namespace moe

#include "tools/training/lookahead.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <vector>

#include "moe/base/random.h"
#include "moe/base/status.h"
#include "moe/routing/routing.h"

namespace moe {
namespace {

constexpr int64_t kContext = TextBatch::kContextBytes;
constexpr int64_t kCuts = 8;

// Both keep the batch's shape, and so the order of every sum.
std::vector<TextBatch> WithOtherEndings(const TextBatch& batch, int64_t cut) {
  std::vector<TextBatch> batches(2, batch);
  const RandomKey key(cut);
  for (int64_t i = cut * kContext; i < std::ssize(batch.contexts); ++i) {
    batches[0].contexts[i] = static_cast<uint8_t>(key.Bits(i));
    // Copies of the last token that is kept compete for its very experts.
    batches[1].contexts[i] = batches[1].contexts[i - kContext];
  }
  return batches;
}

bool AgreeBefore(int64_t cut, const Routing& a, const Routing& b) {
  const auto bits = [](float weight) {
    return std::bit_cast<uint32_t>(weight);
  };
  for (int64_t t = 0; t < cut; ++t) {
    if (!std::ranges::equal(a.ExpertsOf(t), b.ExpertsOf(t)) ||
        !std::ranges::equal(a.WeightsOf(t), b.WeightsOf(t), {}, bits, bits)) {
      return false;
    }
  }
  return true;
}

absl::StatusOr<bool> LooksAhead(Context& context, const ByteModel& model,
                                const TextBatch& batch, Mode mode) {
  MOE_ASSIGN_OR_RETURN(const OwnedRouting original,
                       model.RouteFirstLayer(context, batch, mode));
  for (int64_t i = 0; i < kCuts; ++i) {
    // Inside a sequence, for the routers that look no further than its end.
    const int64_t cut = (i * batch.tokens() / kCuts + 2 * i) | 1;
    if (cut >= batch.tokens()) break;
    for (const TextBatch& other : WithOtherEndings(batch, cut)) {
      MOE_ASSIGN_OR_RETURN(const OwnedRouting routing,
                           model.RouteFirstLayer(context, other, mode));
      if (!AgreeBefore(cut, original, routing)) return true;
    }
  }
  return false;
}

}  // namespace

absl::StatusOr<Lookahead> DetectLookahead(Context& context,
                                          const ByteModel& model,
                                          const TextBatch& batch) {
  Lookahead found;
  MOE_ASSIGN_OR_RETURN(found.in_training,
                       LooksAhead(context, model, batch, Mode::kTraining));
  MOE_ASSIGN_OR_RETURN(found.at_inference,
                       LooksAhead(context, model, batch, Mode::kInference));
  return found;
}

}  // namespace moe

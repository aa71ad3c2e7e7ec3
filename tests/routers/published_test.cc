// Routing rules that published models brought.

#include <cstdint>
#include <string_view>
#include <vector>

#include "absl/strings/str_cat.h"
#include "tests/routers/probe.h"

namespace moe::kit {
namespace {

using ::testing::ElementsAre;

TEST(Capacity, MayHoldInEachSequence) {
  // Every token wants expert 0. The second sequence is empty.
  const std::vector<int64_t> starts = {0, 3, 3, 7};
  const auto seated = [&](std::string_view options,
                          const std::vector<uint8_t>& mask = {}) {
    Probe probe(2, absl::StrCat(R"("top_k": 1, "normalize": false,
                                   "capacity_scope": "sequence",)",
                                options));
    probe.batch.sequence_offsets = starts;
    probe.batch.mask = mask;
    probe.Route({1, 0, 3, 0, 2, 0, 4, 0, 5, 0, 6, 0, 7, 0});
    return probe.cache.routing().TokensOf(0);
  };
  constexpr std::string_view kFirstTwo =
      R"("capacity": 2, "drop_policy": "latest")";
  EXPECT_THAT(seated(kFirstTwo), ElementsAre(0, 1, 3, 4));
  EXPECT_THAT(seated(kFirstTwo, {0, 1, 1, 1, 0, 1, 1}),
              ElementsAre(1, 2, 3, 5));
  EXPECT_THAT(seated(R"("capacity": 1)"), ElementsAre(1, 6));
  // 0.9 and 1.2 seats, rounded up.
  EXPECT_THAT(seated(R"("capacity_factor": 0.6)"), ElementsAre(1, 5, 6));
}

TEST(BiasedLogits, ChoosesByLogitPlusBiasAndWeighsByScore) {
  Probe probe(3, R"("type": "biased_logits", "top_k": 1, "normalize": false)");
  // Added to the scores, this bias would win both tokens.
  probe.Set("router.selection_bias", {0, 2, 0});
  const OwnedRouting routing = probe.Route({3, 0, 0, 1, 0, 0});
  EXPECT_EQ(routing.experts, (Ids{0, 1}));
  EXPECT_THAT(routing.weights, Near({0.952574F, 0.5F}));
}

}  // namespace
}  // namespace moe::kit

// [T, K] ids, which every backend reads by the same rules, and their sort.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "moe/routing/plan.h"
#include "moe/training/load_statistics.h"
#include "tests/kit/backends.h"
#include "tests/kit/matchers.h"
#include "tests/kit/trial.h"

namespace moe::kit {
namespace {

using Floats = std::vector<float>;
using Ids = std::vector<int32_t>;

constexpr int64_t kWidth = 12;

struct Result {
  Floats y;
  Floats grad_x;
  Floats grad_weights;
  std::vector<int64_t> load;
};

template <typename AnyRouting>
Result RunBoth(const MoELayer& layer, const Sample& sample,
               const AnyRouting& routing) {
  const int64_t tokens = sample.tokens();
  Result result{Floats(sample.x.size(), NAN), Floats(sample.x.size(), NAN),
                Floats(routing.weights.size(), NAN),
                std::vector<int64_t>(layer.routing_choices() + 1, 10)};
  Context context = PoisonedContext(2);
  Cache cache;
  Gradients gradients(layer.parameters());
  EXPECT_OK(layer.RunExperts(context, sample.View().x, routing,
                             {result.y.data(), tokens, kWidth}, &cache));
  EXPECT_OK(layer.BackwardExperts(
      context, cache, {sample.grad_y.data(), tokens, kWidth},
      {result.grad_x.data(), tokens, kWidth}, result.grad_weights, gradients));
  EXPECT_OK(AddLoad(context, layer, cache, result.load));
  return result;
}

TEST(Slots, SkipWhatIsNoExpertAndAddRepeats) {
  for (const std::string& backend : BackendsUnderTest()) {
    for (const char* changes :
         {"{}", R"({"experts": {"count": 3, "identity_count": 1}})"}) {
      LayerConfig config = ConfigWith(R"({"d_model": 12, "router": {"top_k": 1},
                         "experts": {"count": 4, "hidden": 8}})",
                                      changes)
                               .value();
      config.backend.type = backend;
      const MoELayer layer = RandomLayer(config).value();
      const Sample sample = Sample::Random(3, kWidth);
      const Ids ids = {2, -1, 2, -7, 4, -1, 1 << 30, 3, 0};
      const Floats weights = {1, NAN, 2, NAN, NAN, NAN, NAN, 4, 5};
      const Result got = RunBoth(layer, sample, SlotRouting{3, ids, weights});

      const std::vector<int64_t> offsets = {0, 1, 1, 3};
      const Ids experts = {2, 3, 0};
      const Floats sums = {3, 4, 5};
      const Result expected =
          RunBoth(layer, sample, Routing{offsets, experts, sums});
      const Floats& g = expected.grad_weights;
      EXPECT_OK(Compare(backend, got.y, expected.y, 1e-6));
      EXPECT_OK(Compare(backend, got.grad_x, expected.grad_x, 1e-6));
      EXPECT_OK(Compare(backend, got.grad_weights,
                        Floats{g[0], 0, g[0], 0, 0, 0, 0, g[1], g[2]}, 1e-6));
      EXPECT_EQ(got.load, (std::vector<int64_t>{11, 10, 12, 11, 13}));

      const Ids unused(9, -1);
      const Result none =
          RunBoth(layer, sample, SlotRouting{3, unused, weights});
      for (const Floats& values : {none.y, none.grad_x, none.grad_weights})
        EXPECT_THAT(values, ::testing::Each(0.0F)) << backend;
    }
  }
}

TEST(Slots, SortStablyOnAnyNumberOfThreads) {
  constexpr int64_t kExperts = 13;
  constexpr int64_t kSlots = 3;
  Ids ids(kSlots * 5001);
  for (size_t i = 0; i < ids.size(); ++i)
    ids[i] = static_cast<int32_t>(RandomKey().Bits(i) % (kExperts + 2)) - 1;
  const Floats weights = NormalValues(std::ssize(ids), 1);
  std::vector<int64_t> expected(ids.size(), -1);
  int64_t rows = 0;
  for (int32_t expert = 0; expert < kExperts; ++expert) {
    for (size_t i = 0; i < ids.size(); ++i) {
      if (ids[i] == expert) expected[i] = rows++;
    }
  }
  for (const int threads : {1, 2, 7}) {
    Context context(threads);
    Arena& arena = context.scratch();
    const SlotRouting slots = {kSlots, ids, weights};
    const Plan plan = Plan::FromSlots(context, slots, kExperts, arena);
    ASSERT_TRUE(std::ranges::equal(plan.row_of_assignment, expected));
    ASSERT_EQ(plan.rows(), rows);
    for (int64_t i = 0; i < std::ssize(ids); ++i) {
      const int64_t row = expected[i];
      ASSERT_TRUE(row < 0 || (plan.tokens[row] == i / kSlots &&
                              plan.weights[row] == weights[i] &&
                              plan.offsets[ids[i]] <= row &&
                              row < plan.offsets[ids[i] + 1]));
    }
    const Plan ragged = Plan::FromRouting(
        context, slots.ToRouting(kExperts, arena), kExperts, arena);
    EXPECT_TRUE(std::ranges::equal(ragged.tokens, plan.tokens));
    EXPECT_TRUE(std::ranges::equal(ragged.weights, plan.weights));
  }
}

}  // namespace
}  // namespace moe::kit

// What ranks must agree on, and that all get an error when they do not.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <set>
#include <string>
#include <vector>

#include "moe/training/checkpoint.h"
#include "tests/parallel/fixtures.h"

namespace moe {
namespace {

using ::testing::ElementsAre;

std::vector<int> Owners(const Placement& placement) {
  std::vector<int> owners(placement.experts());
  for (size_t e = 0; e < owners.size(); ++e) owners[e] = placement.OwnerOf(e);
  return owners;
}

TEST(Placement, KeepsOrderAndGroupsWithoutALoad) {
  EXPECT_THAT(Owners(*Placement::Create(7, 1, 3)),
              ElementsAre(0, 0, 0, 1, 1, 2, 2));
  EXPECT_THAT(Owners(*Placement::Create(8, 2, 3)),
              ElementsAre(0, 0, 0, 0, 1, 1, 2, 2));
  EXPECT_THAT(Owners(*Placement::Create(8, 4, 3)),
              ElementsAre(0, 0, 0, 0, 1, 1, 2, 2));
  EXPECT_THAT(Owners(*Placement::Create(6, 3, 4)),
              ElementsAre(0, 0, 1, 2, 2, 3));
}

TEST(Placement, EvensOutTheLoad) {
  // Heaviest first alone gives 17 and 13.
  const std::vector<int64_t> load = {8, 7, 6, 5, 4, 0};
  EXPECT_EQ(Placement::Create(6, 1, 2)->Imbalance(load), 1.4);
  EXPECT_EQ(Placement::Create(6, 1, 2, load)->Imbalance(load), 1);
}

TEST(Placement, KeepsItsPromisesForAnyLoad) {
  for (uint64_t seed = 0; seed < 300; ++seed) {
    const RandomKey key(seed);
    const int64_t size = 1 + key.Bits(0) % 4;
    const int64_t groups = 1 + key.Bits(1) % 9;
    const int ranks = 1 + key.Bits(2) % (size * groups);
    std::vector<int64_t> load(size * groups);
    for (size_t e = 0; e < load.size(); ++e)
      load[e] = std::pow(key.Uniform(e + 3), 6) * 100;
    const Placement plain = *Placement::Create(size * groups, size, ranks);
    const Placement placed =
        *Placement::Create(size * groups, size, ranks, load);
    EXPECT_LE(placed.Imbalance(load), plain.Imbalance(load));
    size_t fullest = 0;
    for (int r = 0; r < ranks; ++r)
      fullest = std::max(fullest, plain.ExpertsOf(r).size());
    for (int r = 0; r < ranks; ++r) {
      const std::span<const int32_t> held = placed.ExpertsOf(r);
      ASSERT_FALSE(held.empty());
      EXPECT_LE(held.size(), fullest);
      std::set<int64_t> touched;
      for (const int32_t expert : held) touched.insert(expert / size);
      EXPECT_EQ(touched.size(), groups >= ranks ? held.size() / size : 1);
    }
  }
}

TEST(Placement, RefusesWhatCannotBePlaced) {
  EXPECT_REFUSED(Placement::Create(3, 1, 4), "3 experts among 4 ranks");
  EXPECT_REFUSED(Placement::Create(3, 1, 2, std::vector<int64_t>{1, 2}),
                 "has 2 counts");
  EXPECT_REFUSED(Placement::Create(2, 1, 2, std::vector<int64_t>{1, -2}),
                 "the count -2");
}

TEST(Ranks, PlaceNodeGroupsWhole) {
  OnRanks(3, [](SharedRanks ranks) {
    const MoELayer part = MoELayer::Create(Config(R"({"experts": {"count": 8},
        "router": {"type": "node_limited", "node_groups": 4, "max_nodes_per_token": 2}})"),
                                           {ranks})
                              .value();
    EXPECT_THAT(Owners(part.partition()->placement),
                ElementsAre(0, 0, 0, 0, 1, 1, 2, 2));
  });
}

TEST(Ranks, RefuseDifferentLayers) {
  OnRanks(3, [](SharedRanks ranks) {
    const bool odd = ranks->rank() == 2;
    EXPECT_REFUSED(
        MoELayer::Create(Config(odd ? R"({"d_model": 32})" : "{}"), {ranks}),
        "the config's d_model: rank 0 has 24, but rank 2 has 32");
    EXPECT_REFUSED(
        MoELayer::Create(Config(odd ? R"({"router": {"scale": 2}})" : "{}"),
                         {ranks}),
        "differ in the config's router");
    EXPECT_REFUSED(
        MoELayer::Create(Config(odd ? R"({"router": {"scael": 2}})" : "{}"),
                         {ranks}),
        "rank 2: router");
    EXPECT_REFUSED(
        MoELayer::Create(Config(), {ranks, std::vector<int64_t>(7, odd)}),
        "the load to place by");
    EXPECT_REFUSED(
        MoELayer::Create(Config(),
                         [&](Context& context, Parameter& parameter) {
                           return parameter.Initialize(context, RandomKey(odd));
                         },
                         {ranks}),
        "differ in router.weight");
  });
}

// Has a row for each expert, and does not say so.
class Unmarked final : public Expert {
 public:
  explicit Unmarked(Setup& setup) {
    setup.parameters.AddHost(
        {.name = setup.prefix + ".gain", .shape = {setup.count, 2}});
  }
  absl::Status Forward(Context&, const Plan&, ConstTensor, Tensor,
                       SavedTensors*) const override {
    return absl::OkStatus();
  }
  absl::Status Backward(Context&, const Plan&, ConstTensor, const SavedTensors&,
                        ConstTensor, Tensor, std::span<float>,
                        Gradients&) const override {
    return absl::OkStatus();
  }
};

MOE_REGISTER_EXPERT(Unmarked, "unmarked", "cannot be divided");

TEST(Ranks, RefuseExpertsWhoseRowsWouldBeTakenForCopies) {
  LayerConfig config =
      Config(R"({"experts": {"type": "unmarked", "count": 8}})");
  config.experts.options.clear();
  OnRanks(2, [&](SharedRanks ranks) {
    EXPECT_REFUSED(MoELayer::Create(config, {ranks}),
                   "experts.gain must be per_expert");
  });
}

TEST(Ranks, AllLearnOfAnErrorAndCanGoOn) {
  OnRanks(3, [](SharedRanks ranks) {
    Trainer trainer =
        Trainer::Create(MoELayer::Create(Config(), {ranks}).value()).value();
    Context context(1);
    std::vector<float> x = kit::NormalValues(2 * kWidth, ranks->rank());
    std::vector<float> y(x.size());
    const ConstTensor wrong(x.data(), ranks->rank() == 1 ? 1 : 2, kWidth);
    EXPECT_REFUSED(trainer.Forward(context, {.x = wrong}, Rows(y)),
                   "rank 1: the output is [2, 24]");
    ASSERT_OK(trainer.Forward(context, {.x = Rows(x)}, Rows(y)));
    ASSERT_OK(trainer.Backward(context, Rows(x), {}));
    const float before = trainer.GradientOf("router.weight").value()[0];
    EXPECT_REFUSED(trainer.Backward(context, wrong, {}),
                   "rank 1: the output's gradient");
    EXPECT_EQ(trainer.GradientOf("router.weight").value()[0], before);
    EXPECT_REFUSED(trainer.Step(context, {.adamw = {.learning_rate =
                                                        0.5 * ranks->rank()}}),
                   "rank 1 has learning_rate 0.5");
    EXPECT_OK(trainer.Step(context));
  });
}

TEST(Ranks, AllStepOrNoneDoes) {
  OnRanks(2, [](SharedRanks ranks) {
    MoELayer layer = MoELayer::Create(Config(), {ranks}).value();
    AdamW optimizer = AdamW::Create(layer.parameters()).value();
    Context context(1);
    const int64_t version = layer.parameters().Version();
    EXPECT_REFUSED(
        optimizer.Step(context, {.learning_rate = 0.5 - ranks->rank()}),
        "rank 1: learning_rate is -0.5");
    EXPECT_EQ(layer.parameters().Version(), version);
  });
}

TEST(Ranks, NoticeWhenTheyAreOutOfStep) {
  OnRanks(2, [](SharedRanks ranks) {
    const bool odd = ranks->rank() == 1;
    const MoELayer layers[] = {MoELayer::Create(Config(), {ranks}).value(),
                               MoELayer::Create(Config(), {ranks}).value()};
    Context context(1);
    std::vector<float> x(kWidth, 1);
    std::vector<float> y(kWidth);
    EXPECT_REFUSED(layers[odd].Forward(context, {.x = Rows(x)}, Rows(y)),
                   "out of step");
    const ConstTensor typed(x.data(), odd ? DType::kBF16 : DType::kF32, 1,
                            kWidth, kWidth);
    EXPECT_REFUSED(layers[0].Forward(context, {.x = typed}, Rows(y)),
                   "or both bf16");

    Cache caches[2];
    for (Cache& cache : caches)
      ASSERT_OK(layers[0].Forward(context, {.x = Rows(x)}, Rows(y), &cache));
    Gradients none;
    EXPECT_REFUSED(
        layers[0].Backward(context, caches[odd], Rows(x), Rows(y), none),
        "different passes");

    const absl::Status status =
        odd ? ranks->Meet({"one more step"}) : absl::OkStatus();
    EXPECT_REFUSED(ranks->Finish(status),
                   "rank 0 is at the end, but rank 1 is at one more step");
  });
}

TEST(Ranks, KeepTheLastCheckpointWhenSavingFails) {
  OnRanks(3, [](SharedRanks ranks) {
    Trainer trainer =
        Trainer::Create(MoELayer::Create(Config(), {ranks}).value()).value();
    Context context(1);
    const std::string path = TempPath("kept");
    ASSERT_OK(SaveCheckpoint(context, trainer, path));
    const std::string saved = Contents(path);
    EXPECT_REFUSED(SaveCheckpoint(context, trainer, path + "/no/folder"),
                   "rank 0: cannot write");
    EXPECT_REFUSED(
        LoadCheckpoint(context, ranks->rank() == 1 ? path + "-absent" : path,
                       Config().backend, {ranks}),
        "rank 1: " + path);
    Parameter& down =
        *trainer.layer().parameters().Find("experts.down").value();
    if (ranks->rank() == 2) {
      ASSERT_OK(
          down.Assign(context, std::vector<float>(down.spec().size(), NAN)));
    }
    EXPECT_REFUSED(SaveCheckpoint(context, trainer, path),
                   "experts.down is not finite");
    EXPECT_TRUE(Contents(path) == saved);
  });
}

}  // namespace
}  // namespace moe

// Any number of ranks must do what one process does with all their tokens.

#include <cmath>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_join.h"
#include "moe/config/json.h"
#include "moe/io/layer_file.h"
#include "moe/training/checkpoint.h"
#include "tests/parallel/fixtures.h"

namespace moe {
namespace {

using kit::Compare;
using kit::Sample;

constexpr double kRounding = 2e-5;

// Of 16 tokens. With three or four ranks, one has none.
std::vector<int64_t> UnevenCounts(int ranks) {
  return std::vector<std::vector<int64_t>>{
      {16}, {5, 11}, {0, 7, 9}, {6, 1, 0, 9}}[ranks - 1];
}

void ExpectSamePasses(const MoELayer& whole, const Sample& sample,
                      const std::vector<int64_t>& counts,
                      Parallelism parallelism = {},
                      double tolerance = kRounding) {
  const kit::Outcome of_all = kit::RunBothPasses(whole, sample).value();
  OnRanks(std::ssize(counts), [&, parallelism](SharedRanks ranks) {
    SCOPED_TRACE(absl::StrCat("rank ", ranks->rank(), " of ", ranks->size(),
                              ": ", ToJsonText(whole.config().ToJson())));
    const MoELayer part =
        PartOf(whole, {ranks, parallelism.load, parallelism.combine});
    const std::vector<int64_t> tokens = TokensOf(ranks->rank(), counts);
    kit::Outcome expected = of_all.Pick(tokens);
    for (auto& [name, gradient] : expected.gradients)
      gradient = HeldOf(gradient, part.parameters().Find(name).value()->spec());
    const auto got = kit::RunBothPasses(part, sample.Pick(tokens));
    ASSERT_OK(got);
    EXPECT_OK(Compare(*got, expected, tolerance));
    // One process adds the adapters' rows after all of the experts' own.
    if (parallelism.combine == Combine::kRows &&
        !whole.config().experts.options.isMember("lora_rank") &&
        whole.config().backend.type == "highway") {
      EXPECT_OK(Compare(*got, expected, 0, kit::Upto::kInputGradient));
    }
  });
}

TEST(Ranks, MatchOneProcessOnOutputsAndGradients) {
  for (
      const char* changes : {
          R"({})",
          R"({"experts": {"weigh_input": true, "type": "mlp"}})",
          R"({"experts": {"lora_rank": 3}})",
          R"({"experts": {"latent": 10, "identity_count": 2, "output_bias": true}})",
          R"({"router": {"type": "relu"}})",
          R"({"router": {"type": "cosine"}})",
          R"({"router": {"type": "node_limited", "node_groups": 3, "max_nodes_per_token": 2},
               "experts": {"count": 9}})",
      }) {
    const MoELayer whole = kit::RandomLayer(Config(changes)).value();
    for (int ranks = 1; ranks <= kMostRanks; ++ranks) {
      for (const Combine combine : {Combine::kSums, Combine::kRows}) {
        ExpectSamePasses(whole, Sample::Random(16, kWidth), UnevenCounts(ranks),
                         {.combine = combine});
      }
    }
  }
}

TEST(Ranks, MatchOneProcessOnBFloat16RowsAndQuantisedWeights) {
  Sample sample = Sample::Random(16, kWidth);
  sample.RoundToBFloat16();
  for (const char* changes : {R"({"experts": {"weights": "bf16"}})",
                              R"({"experts": {"weights": "int8"}})"}) {
    ExpectSamePasses(kit::RandomLayer(Config(changes)).value(), sample,
                     UnevenCounts(3), {.combine = Combine::kRows}, 1e-2);
  }
}

TEST(Ranks, MatchOneProcessWhenPlacedByLoad) {
  ExpectSamePasses(kit::RandomLayer(Config()).value(),
                   Sample::Random(16, kWidth), UnevenCounts(3),
                   {.load = {90, 70, 50, 1, 2, 3, 4}});
}

TEST(Ranks, MatchOneProcessWhenAllTokensGoToOneRank) {
  MoELayer whole =
      kit::RandomLayer(Config(R"({"experts": {"count": 12}})")).value();
  std::vector<float> bias(12);
  bias[9] = bias[10] = bias[11] = 10;
  ASSERT_OK(kit::SetParameter(whole, "router.selection_bias", bias));
  for (const std::vector<int64_t>& counts :
       {std::vector<int64_t>{7, 0}, {0, 3, 4}, {3, 0, 4, 0}}) {
    ExpectSamePasses(whole, Sample::Random(7, kWidth), counts);
  }
  ExpectSamePasses(whole, Sample::Random(0, kWidth), {0, 0, 0});
}

TEST(Ranks, HoldOnlyTheirOwnSeededExperts) {
  const MoELayer whole = MoELayer::Create(Config()).value();
  OnRanks(3, [&](SharedRanks ranks) {
    const MoELayer part = MoELayer::Create(Config(), {ranks}).value();
    EXPECT_EQ(part.Summary().bytes, whole.Summary().bytes);
    EXPECT_EQ(part.parameters().Find("experts.down").value()->spec().groups(),
              ranks->rank() == 0 ? 3 : 2);
    for (int64_t i = 0; i < part.parameters().size(); ++i) {
      const Parameter& own = part.parameters()[i];
      EXPECT_EQ(own.ToFloats(),
                HeldOf(whole.parameters()[i].ToFloats(), own.spec()));
    }
  });
}

TEST(Ranks, SendATokenOnceToEachRankThatItNeeds) {
  OnRanks(2, [](SharedRanks ranks) {
    const MoELayer part = MoELayer::Create(Config(), {ranks}).value();
    Context context = part.NewContext();
    // Rank 1 holds experts 4 to 6, and so gets tokens 0 and 2 of rank 0.
    const std::vector<int32_t> ids = {4, 5, 6, 0, 1, 2, 0, 4, 5};
    const OwnedRouting routing =
        ranks->rank() == 0
            ? OwnedRouting::FromTopK(3, ids, std::vector(9, 1.0F)).value()
            : OwnedRouting();
    std::vector<float> x(Routing(routing).tokens() * kWidth, 1);
    const int64_t before = ranks->bytes_sent();
    ASSERT_OK(part.RunExperts(context, Rows(x), routing, Rows(x)));
    constexpr int64_t kTicketBytes = 12;
    EXPECT_EQ(ranks->bytes_sent() - before,
              2 * kWidth * 4 + (ranks->rank() == 0 ? 5 * kTicketBytes : 0));
  });
}

TEST(Ranks, ServeTheOnlyRankThatWantsAGradient) {
  const MoELayer whole = kit::RandomLayer(Config()).value();
  const Sample sample = Sample::Random(16, kWidth);
  const kit::Outcome expected = kit::RunBothPasses(whole, sample).value();
  OnRanks(3, [&](SharedRanks ranks) {
    const MoELayer part = PartOf(whole, {ranks});
    Context context = part.NewContext();
    const auto tokens = TokensOf(ranks->rank(), UnevenCounts(3));
    Sample own = sample.Pick(tokens);
    std::vector<float> result(own.x.size());
    Cache cache;
    Gradients all_frozen;
    ASSERT_OK(part.Forward(context, own.View(), Rows(result), &cache));
    const bool wants = ranks->rank() == 1;
    ASSERT_OK(part.Backward(context, cache, Rows(own.grad_y),
                            wants ? Rows(result) : Tensor(), all_frozen));
    if (!wants) return;
    EXPECT_OK(
        Compare("grad_x", result, expected.Pick(tokens).grad_x, kRounding));
  });
}

TEST(Ranks, DrawDifferentNoise) {
  OnRanks(2, [](SharedRanks ranks) {
    const MoELayer part =
        MoELayer::Create(Config(R"({"router": {"type": "noisy_top_k"}})"),
                         {ranks})
            .value();
    Sample sample = Sample::Random(4, kWidth);
    sample.mode = Mode::kTraining;
    const kit::Outcome outcome = kit::RunBothPasses(part, sample).value();
    EXPECT_REFUSED(
        ranks->CheckSame("a weight", absl::StrCat(outcome.routing.weights[0])),
        "differ");
  });
}

constexpr TrainerOptions kTraining = {
    .adamw = {.learning_rate = 0.01},
    .max_gradient_norm = 0.5,
    .auxiliary = {.batch_balance = 1, .sequence_balance = 2, .z = 0.1}};

// Two passes add up in each step. Each rank's tokens are a sequence. A trainer
// with no ranks takes those of all.
StepReport TrainStep(Context& context, Trainer& trainer,
                     const std::vector<int64_t>& counts) {
  for (int pass = 0; pass < 2; ++pass) {
    Sample sample =
        Sample::Random(16, kWidth, 2 * trainer.progress().steps + pass);
    std::vector<int64_t> offsets = {0};
    if (const Ranks* ranks = RanksOf(trainer.layer().partition())) {
      sample = sample.Pick(TokensOf(ranks->rank(), counts));
      offsets.push_back(sample.tokens());
    } else {
      for (const int64_t count : counts)
        offsets.push_back(offsets.back() + count);
    }
    Batch batch = sample.View();
    batch.sequence_offsets = offsets;
    std::vector<float> y(sample.x.size());
    EXPECT_OK(trainer.Forward(context, batch, Rows(y)));
    EXPECT_OK(trainer.Backward(context, Rows(sample.grad_y), {}));
  }
  return trainer.Step(context).value();
}

void ExpectSameState(const Trainer& part, const Trainer& whole) {
  for (int64_t i = 0; i < whole.layer().parameters().size(); ++i) {
    const Parameter& own = part.layer().parameters()[i];
    EXPECT_OK(
        Compare(own.spec().name, own.ToFloats(),
                HeldOf(whole.layer().parameters()[i].ToFloats(), own.spec()),
                own.spec().trainable ? 1e-4 : 0));
  }
  EXPECT_EQ(part.load().lifetime(), whole.load().lifetime());
}

TEST(Ranks, MatchOneProcessOverTenSteps) {
  for (int count = 1; count <= kMostRanks; ++count) {
    // A router's own loss also counts the tokens of all ranks.
    const LayerConfig config =
        count == 3
            ? Config(R"({"router": {"type": "relu", "initial_penalty": 1}})")
            : Config();
    OnRanks(count, [&](SharedRanks ranks) {
      Context context(1);
      Trainer whole =
          Trainer::Create(MoELayer::Create(config).value(), kTraining).value();
      Trainer part =
          Trainer::Create(PartOf(whole.layer(), {ranks}), kTraining).value();
      for (int step = 0; step < 10; ++step) {
        const StepReport expected =
            TrainStep(context, whole, UnevenCounts(count));
        const StepReport got = TrainStep(context, part, UnevenCounts(count));
        // AdamW would hide a gradient that grew with the number of ranks.
        EXPECT_NEAR(*got.gradient_norm / *expected.gradient_norm, 1, kRounding);
        EXPECT_EQ(got.load_ratio, expected.load_ratio);
        EXPECT_NEAR(part.last_losses().total(), whole.last_losses().total(),
                    1e-4);
      }
      ExpectSameState(part, whole);
    });
  }
}

TEST(Ranks, LearnTheSameFromWhatTheirRoutersObserve) {
  OnRanks(3, [&](SharedRanks ranks) {
    Context context(1);
    const LayerConfig config = Config(R"({"router": {"type": "quantile"}})");
    Trainer part =
        Trainer::Create(MoELayer::Create(config, {ranks}).value()).value();
    TrainStep(context, part, UnevenCounts(3));
    const std::vector<float> thresholds =
        part.layer().parameters().Find("router.thresholds").value()->ToFloats();
    EXPECT_NE(thresholds.front(), 0);
    EXPECT_OK(
        ranks->CheckSame("the thresholds", absl::StrJoin(thresholds, " ")));
  });
}

TEST(Ranks, AllSkipAStepIfOneHasAGradientThatIsNotFinite) {
  OnRanks(2, [&](SharedRanks ranks) {
    Context context(1);
    Trainer part =
        Trainer::Create(MoELayer::Create(Config(), {ranks}).value()).value();
    const std::vector<float> before = part.layer().parameters()[0].ToFloats();
    for (const std::string name : {"experts.down", "router.weight"}) {
      if (ranks->rank() == 1) part.GradientOf(name).value()[0] = NAN;
      EXPECT_REFUSED(part.Step(context), "not finite, at " + name);
    }
    EXPECT_EQ(part.layer().parameters()[0].ToFloats(), before);
    EXPECT_EQ(part.progress().steps, 0);
    EXPECT_OK(part.Step(context));
  });
}

TEST(Ranks, ResumeFromACheckpointOfOtherRanks) {
  const std::string path = TempPath("three");
  OnRanks(3, [&](SharedRanks ranks) {
    Context context(1);
    Trainer part =
        Trainer::Create(MoELayer::Create(Config(), {ranks}).value(), kTraining)
            .value();
    for (int step = 0; step < 3; ++step)
      TrainStep(context, part, UnevenCounts(3));
    EXPECT_OK(SaveCheckpoint(context, part, path));
  });
  OnRanks(2, [&](SharedRanks ranks) {
    Context context(1);
    const Load load = CheckpointReader::Open(path)->LifetimeLoad(0).value();
    Trainer part =
        LoadCheckpoint(context, path, Config().backend, {ranks, load.counts})
            .value();
    Trainer whole =
        Trainer::Create(MoELayer::Create(Config()).value(), kTraining).value();
    for (int step = 0; step < 3; ++step)
      TrainStep(context, whole, UnevenCounts(3));
    for (int step = 0; step < 3; ++step) {
      TrainStep(context, whole, UnevenCounts(2));
      TrainStep(context, part, UnevenCounts(2));
    }
    ExpectSameState(part, whole);
  });
}

TEST(Ranks, WriteTheFilesThatOneProcessWrites) {
  const LayerConfig config = Config(R"({"experts": {"weights": "bf16"}})");
  OnRanks(3, [&](SharedRanks ranks) {
    Context context(1);
    const std::string of_one = TempPath("one", ranks->rank());
    const std::string of_all = TempPath("all");
    Trainer whole = Trainer::Create(kit::RandomLayer(config).value()).value();
    TrainStep(context, whole, {16});
    ASSERT_OK(SaveCheckpoint(context, whole, of_one));
    const Trainer part = LoadCheckpoint(context, of_one, config.backend,
                                        {ranks, {9, 8, 7, 1, 1, 1, 1}})
                             .value();
    ASSERT_OK(SaveCheckpoint(context, part, of_all));
    EXPECT_TRUE(Contents(of_all) == Contents(of_one));
    ASSERT_OK(SaveLayer(whole.layer(), of_one + ".layer"));
    ASSERT_OK(SaveLayer(part.layer(), of_all + ".layer"));
    EXPECT_TRUE(Contents(of_all + ".layer") == Contents(of_one + ".layer"));

    SafetensorsWriter alone;
    AddLayer(alone, context, 0, StoredLayer::Of(part.layer()));
    EXPECT_REFUSED(alone.Write(of_one + ".layer"), "is divided among ranks");
  });
}

}  // namespace
}  // namespace moe

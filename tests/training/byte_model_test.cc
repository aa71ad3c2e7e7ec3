// The byte model, its text, and comparisons of routers on it.

#include "tools/training/byte_model.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "moe/io/output_file.h"
#include "moe/simd/rows.h"
#include "tests/training/fixtures.h"
#include "tools/training/comparison.h"
#include "tools/training/comparison_table.h"
#include "tools/training/report.h"
#include "tools/training/training_run.h"

namespace moe {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Not;

Corpus CorpusOf(const std::string& text) {
  const std::string path = TempPath("text");
  EXPECT_OK(WriteFile(path, text));
  return Corpus::FromFile(path).value();
}

TEST(Corpus, HoldsOutTheLastTenthAndNeverShowsATarget) {
  std::string text;
  for (int i = 1; i <= 250; ++i) text.push_back(static_cast<char>(i));
  const Corpus corpus = CorpusOf(text);
  const TextBatch batch = corpus.TrainingBatch(RandomKey(1), 2000).value();
  EXPECT_EQ(std::ranges::min(batch.targets), 1);
  EXPECT_EQ(std::ranges::max(batch.targets), 225);
  int wrong = 0;
  for (size_t i = 0; i < batch.contexts.size(); ++i) {
    const int back = i % TextBatch::kContextBytes + 1;
    const int target = batch.targets[i / TextBatch::kContextBytes];
    wrong += batch.contexts[i] != std::max(0, target - back);
  }
  EXPECT_EQ(wrong, 0);

  const std::vector<TextBatch> held_out = corpus.HeldOutBatches(16).value();
  ASSERT_EQ(held_out.size(), 1);
  EXPECT_EQ(std::string(held_out[0].targets.begin(), held_out[0].targets.end()),
            text.substr(225));
}

TEST(ByteModel, GradientsMatchFiniteDifferences) {
  Context context(1);
  LayerConfig config = TinyConfig("softmax_top_k");
  config.router.top_k = kExperts;  // No choice can flip.
  std::vector<Trainer> layers;
  for (config.seed = 1; config.seed <= 2; ++config.seed) {
    layers.push_back(NewTrainer(config));
  }
  ByteModel model =
      ByteModel::Create(context, std::move(layers), RandomKey(1)).value();
  const TextBatch batch =
      CorpusOf(absl::StrCat(std::string(90, 'a'), "the quick brown fox jumps"))
          .HeldOutBatches(1)
          ->front();
  ASSERT_OK(model.ForwardAndBackward(context, batch));

  for (AdamW* optimizer : {&model.optimizer(), &model.layers()[0].optimizer(),
                           &model.layers()[1].optimizer()}) {
    for (const AdamWState& state : optimizer->states()) {
      Parameter& parameter = state.parameter();
      const std::span<const float> gradient =
          optimizer->gradients().Of(parameter);
      const double norm =
          std::sqrt(Dot(DType::kF32, gradient.data(), gradient));
      const std::vector<float> values = parameter.ToFloats();
      // Along the gradient, the slope is its norm.
      const auto loss_at = [&](double distance) {
        std::vector<float> moved = values;
        AddScaled(distance / norm, DType::kF32, gradient.data(), moved);
        EXPECT_OK(parameter.Assign(context, moved));
        return model.Evaluate(context, batch).value();
      };
      EXPECT_NEAR((loss_at(0.01) - loss_at(-0.01)) / 0.02, norm, 0.01 * norm)
          << parameter.spec().name;
      loss_at(0);
    }
  }
}

struct Result {
  double first_loss;
  double last_loss;
  double load_ratio;
};

Result TrainOnSkewedSources(double bias_update_rate) {
  Context context(1);
  const Corpus corpus = Corpus::Synthetic();
  RunSettings settings = {.layer = SmallLayerConfig("sigmoid_aux_free")};
  settings.layer.router.options["bias_update_rate"] = bias_update_rate;
  TrainingRun run = TrainingRun::Create(context, settings).value();
  const double first_loss = run.HeldOutLoss(context, corpus).value();
  Interval interval;
  for (int step = 0; step < 600; ++step) {
    if (step == 500) interval = {};
    EXPECT_OK(run.Step(context, corpus, interval));
  }
  return {first_loss, run.HeldOutLoss(context, corpus).value(),
          interval.LoadRatio()};
}

TEST(Balancing, TheBiasEvensOutSkewedDataAndTheLossFallsEitherWay) {
  const Result with = TrainOnSkewedSources(0.001);
  const Result without = TrainOnSkewedSources(0);
  EXPECT_LT(with.load_ratio, 1.2);
  EXPECT_GT(without.load_ratio, 1.8);
  EXPECT_LT(with.last_loss, with.first_loss / 3);
  EXPECT_LT(without.last_loss, without.first_loss / 3);
}

Comparison CompareBriefly(std::vector<Candidate> candidates,
                          int64_t seeds = 1) {
  Context context(1);
  const ComparisonPlan plan = {
      std::move(candidates), {.layers = 1, .sequences = 4}, 4, seeds, 4};
  std::string text;
  for (int i = 0; i < 500; ++i) absl::StrAppend(&text, i * i, " ");
  return Compare(context, plan, CorpusOf(text),
                 [](const Candidate&, int64_t) { return true; })
      .value();
}

Outcome OutcomeOf(const LayerConfig& config, int64_t seeds = 1) {
  const Outcome outcome = CompareBriefly({{"only", config}}, seeds).outcomes[0];
  EXPECT_OK(outcome.status);
  return outcome;
}

TEST(Comparison, MeasuresLossSpreadExpertsAndNodes) {
  const Outcome free = OutcomeOf(SmallLayerConfig("sigmoid_aux_free"), 2);
  const std::vector<double>& losses = free.held_out_losses;
  ASSERT_EQ(losses.size(), 2);
  EXPECT_NE(losses[0], losses[1]);
  EXPECT_DOUBLE_EQ(free.Loss().mean,
                   Estimate::Of(free.curve.back().held_out_losses).mean);
  EXPECT_NEAR(*free.Loss().spread,
              std::abs(losses[0] - losses[1]) / std::sqrt(2), 1e-12);
  EXPECT_EQ(free.figures.experts_per_token, 4);
  EXPECT_GT(free.figures.nodes_per_token, 2.3);
  EXPECT_EQ(free.figures.dropped_assignments, 0);

  LayerConfig one_node = SmallLayerConfig("node_limited");
  one_node.router.options["max_nodes_per_token"] = 1;
  EXPECT_EQ(OutcomeOf(one_node).figures.nodes_per_token, 1);
}

TEST(Comparison, GivesEveryCandidateTheSameDataAndSeeds) {
  LayerConfig reseeded = TinyConfig();
  reseeded.seed = 77;
  const Comparison comparison =
      CompareBriefly({{"a", TinyConfig()}, {"b", reseeded}}, 2);
  EXPECT_EQ(comparison.outcomes[0].held_out_losses,
            comparison.outcomes[1].held_out_losses);
}

TEST(Estimate, PairingCancelsWhatTheSeedsShare) {
  const std::vector<double> a = {1.11, 2.09, 3.10};
  const std::vector<double> b = {1, 2, 3};
  const Estimate paired = Estimate::OfDifferences(a, b);
  EXPECT_NEAR(paired.mean, 0.1, 1e-12);
  EXPECT_NEAR(*paired.margin, 4.303 * 0.01 / std::sqrt(3), 1e-9);
  EXPECT_FALSE(paired.WithinNoise());
  EXPECT_TRUE(Estimate::Of(b).WithinNoise());
  EXPECT_TRUE(Estimate::Of({{5.0}}).WithinNoise());
  // Student's t for ten degrees of freedom is 2.228.
  const Estimate many = Estimate::Of({{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10}});
  EXPECT_NEAR(*many.margin / *many.spread * std::sqrt(11), 2.228, 1e-3);
}

TEST(Comparison, AFailureGetsARowAndStopsNobody) {
  const Comparison comparison = CompareBriefly(
      {{"bad", TinyConfig("softmax_top_k", "int8")}, {"good", TinyConfig()}});
  EXPECT_OK(comparison.outcomes[0].status);
  EXPECT_EQ(TableCells(comparison)[2][1], "failed");
  EXPECT_THAT(TableNotes(comparison),
              ElementsAre(HasSubstr("bad failed: cannot train")));
  EXPECT_TRUE(ToJson(comparison, comparison.outcomes[1]).isMember("error"));
}

// Declares nothing, but gives a token the best expert of the next one.
class Peeking final : public SelectingRouter {
 public:
  explicit Peeking(Setup& /*setup*/) {}

  absl::Status Select(Context& /*context*/, const RouterInput& input,
                      Selection& selection) const override {
    for (int64_t t = 0; t < input.tokens(); ++t) {
      const auto next = input.LogitsOf(std::min(t + 1, input.tokens() - 1));
      selection.Add(t, std::ranges::max_element(next) - next.begin());
    }
    return absl::OkStatus();
  }
};

MOE_REGISTER_ROUTER(Peeking, "peeking", "cheats");

TEST(Lookahead, IsFoundByExperimentInEachMode) {
  for (const std::string& router : Registry<Router>::Global().Names()) {
    const LayerConfig config = SmallLayerConfig(router);
    const RouterTraits traits = MoELayer::Create(config)->router().traits();
    const Lookahead found = OutcomeOf(config).lookahead;
    const bool cheats = router == "peeking";
    EXPECT_EQ(found.in_training,
              cheats || traits.LooksAtOtherTokens(Mode::kTraining))
        << router;
    EXPECT_EQ(found.at_inference,
              cheats || traits.LooksAtOtherTokens(Mode::kInference))
        << router;
  }
}

TEST(Lookahead, ACapacityLooksAheadUnlessItDropsTheLatest) {
  LayerConfig by_weight = SmallLayerConfig("softmax_top_k");
  by_weight.router.options["capacity_factor"] = 0.5;
  LayerConfig by_position = by_weight;
  by_position.router.options["drop_policy"] = "latest";
  const Comparison comparison =
      CompareBriefly({{"weight", by_weight}, {"position", by_position}});
  EXPECT_EQ(TableCells(comparison)[1][0], "position");
  EXPECT_EQ(TableCells(comparison)[2][0], "weight *");
  const RoutingFigures& figures = comparison.outcomes[0].figures;
  EXPECT_GE(figures.dropped_assignments, 0.5);
  EXPECT_DOUBLE_EQ(figures.experts_per_token,
                   4 * (1 - figures.dropped_assignments));
  EXPECT_GT(figures.unrouted_tokens, 0);
}

TEST(Report, IsSelfContainedAndKeepsNamesAsText) {
  Comparison comparison =
      CompareBriefly({{"<script>a&b", TinyConfig()},
                      {"\"><img>", TinyConfig("hash", "int8")}});
  comparison.data = "<iframe>";
  const std::string page = ReportPage(comparison);
  EXPECT_THAT(page, HasSubstr("<td>&lt;script&gt;a&amp;b</td>"));
  EXPECT_THAT(page, HasSubstr("<polyline"));
  EXPECT_THAT(page, HasSubstr("Expert load over time"));
  for (const char* part :
       {"<script", "<img", "<iframe", "src=", "href=", "url(", "nan,"}) {
    EXPECT_THAT(page, Not(HasSubstr(part)));
  }
}

}  // namespace
}  // namespace moe

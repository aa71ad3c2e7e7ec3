#include "tools/training/comparison.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "moe/base/status.h"
#include "tools/bench/stopwatch.h"

namespace moe {
namespace {

constexpr int64_t kCurvePoints = 20;

double Quotient(int64_t part, int64_t whole) {
  return whole == 0 ? 0
                    : static_cast<double>(part) / static_cast<double>(whole);
}

// What an Interval's loads do not tell. Tokens count once for each layer.
struct TokenCounts {
  void Add(const Trainer& trainer, int64_t nodes) {
    const Routing& routing = trainer.last_cache().routing();
    // Further choices, which return their input, lie on no node.
    const int64_t experts = trainer.layer().config().experts.count;
    std::vector<int64_t> last_visitor(nodes, -1);
    for (int64_t t = 0; t < routing.tokens(); ++t) {
      unrouted += routing.ExpertsOf(t).empty() ? 1 : 0;
      for (const int32_t expert : routing.ExpertsOf(t)) {
        if (expert >= experts) continue;
        int64_t& visitor = last_visitor[expert * nodes / experts];
        node_visits += std::exchange(visitor, t) == t ? 0 : 1;
      }
    }
    tokens += routing.tokens();
    assignments += routing.assignments();
    dropped += trainer.last_cache().dropped();
  }

  int64_t tokens = 0;
  int64_t assignments = 0;
  int64_t dropped = 0;
  int64_t unrouted = 0;
  int64_t node_visits = 0;
};

// Trains one candidate with one seed, and adds its part to the outcome's means.
class Trial {
 public:
  Trial(Context& context, const ComparisonPlan& plan, const Corpus& corpus,
        TrainingRun& run, Outcome& outcome)
      : context_(context),
        plan_(plan),
        corpus_(corpus),
        run_(run),
        outcome_(outcome),
        weight_(Quotient(1, plan.seeds)) {}

  absl::Status Run(absl::FunctionRef<bool(int64_t step)> on_step) {
    const int64_t points = std::min(kCurvePoints, plan_.steps);
    outcome_.curve.resize(points);
    for (int64_t i = 0; i < points; ++i) {
      MOE_RETURN_IF_ERROR(TrainUntil(plan_.steps * (i + 1) / points, on_step));
      MOE_RETURN_IF_ERROR(
          AddPoint(outcome_.curve[i], /*evaluate=*/(points - i) % 2 == 1));
    }
    AddFigures();
    MOE_ASSIGN_OR_RETURN(
        const TextBatch batch,
        corpus_.TrainingBatch(RandomKey(), plan_.settings.sequences));
    MOE_ASSIGN_OR_RETURN(const Lookahead found,
                         DetectLookahead(context_, run_.model(), batch));
    outcome_.lookahead.in_training |= found.in_training;
    outcome_.lookahead.at_inference |= found.at_inference;
    return absl::OkStatus();
  }

 private:
  absl::Status TrainUntil(int64_t last,
                          absl::FunctionRef<bool(int64_t step)> on_step) {
    interval_ = {};
    counts_ = {};
    while (run_.steps() < last) {
      const bench::Stopwatch stopwatch;
      MOE_RETURN_IF_ERROR(run_.Step(context_, corpus_, interval_));
      training_seconds_ += stopwatch.Seconds();
      if (last == plan_.steps) {
        for (const Trainer& trainer : run_.model().layers()) {
          counts_.Add(trainer, plan_.nodes);
        }
      }
      if (!on_step(run_.steps())) return absl::CancelledError("interrupted");
    }
    return absl::OkStatus();
  }

  absl::Status AddPoint(CurvePoint& point, bool evaluate) {
    point.step = run_.steps();
    point.training_loss += weight_ * interval_.MeanLoss();
    point.load_ratio += weight_ * interval_.LoadRatio();
    if (point.loads.empty()) point.loads = interval_.loads;
    if (!evaluate) return absl::OkStatus();
    MOE_ASSIGN_OR_RETURN(held_out_loss_, run_.HeldOutLoss(context_, corpus_));
    point.held_out_losses.push_back(held_out_loss_);
    return absl::OkStatus();
  }

  void AddFigures() {
    outcome_.held_out_losses.push_back(held_out_loss_);
    outcome_.parameters = run_.model().TotalParameters();
    RoutingFigures& mean = outcome_.figures;
    mean.load_ratio += weight_ * interval_.LoadRatio();
    for (const Load& load : interval_.loads) {
      mean.dead_experts += Quotient(load.IdleExperts(), plan_.seeds);
    }
    const TokenCounts& n = counts_;
    mean.dropped_assignments +=
        weight_ * Quotient(n.dropped, n.assignments + n.dropped);
    mean.unrouted_tokens += weight_ * Quotient(n.unrouted, n.tokens);
    mean.experts_per_token += weight_ * Quotient(n.assignments, n.tokens);
    mean.nodes_per_token += weight_ * Quotient(n.node_visits, n.tokens);
    mean.tokens_per_second +=
        Quotient(run_.steps() * run_.tokens_per_step(), plan_.seeds) /
        training_seconds_;
  }

  Context& context_;
  const ComparisonPlan& plan_;
  const Corpus& corpus_;
  TrainingRun& run_;
  Outcome& outcome_;
  double weight_;
  Interval interval_;
  TokenCounts counts_;
  double held_out_loss_ = 0;
  double training_seconds_ = 0;
};

absl::Status TrainAllSeeds(Context& context, const ComparisonPlan& plan,
                           const Corpus& corpus, Outcome& outcome,
                           absl::FunctionRef<bool(int64_t steps)> on_step) {
  RunSettings settings = plan.settings;
  settings.layer = outcome.candidate.layer;
  settings.training = outcome.candidate.training.value_or(settings.training);
  for (int64_t i = 0; i < plan.seeds; ++i) {
    // The largest seed is followed by 0.
    settings.layer.seed = static_cast<int64_t>(
        (static_cast<uint64_t>(plan.settings.layer.seed) + i) &
        std::numeric_limits<int64_t>::max());
    MOE_ASSIGN_OR_RETURN(TrainingRun run,
                         TrainingRun::Create(context, settings));
    MOE_RETURN_IF_ERROR(Within(
        absl::StrCat("seed ", settings.layer.seed),
        Trial(context, plan, corpus, run, outcome).Run([&](int64_t step) {
          return on_step(i * plan.steps + step);
        })));
  }
  return absl::OkStatus();
}

auto Rank(const Outcome& outcome) {
  const bool failed = !outcome.status.ok();
  return std::tuple(failed, !failed && outcome.lookahead.any(),
                    failed ? 0 : outcome.Loss().mean);
}

}  // namespace

const Outcome* Comparison::Baseline() const {
  for (const Outcome& outcome : outcomes) {
    if (plan.baseline.empty() || outcome.candidate.name == plan.baseline)
      return outcome.status.ok() ? &outcome : nullptr;
  }
  return nullptr;
}

std::optional<Estimate> Comparison::Difference(const Outcome& outcome) const {
  const Outcome* baseline = Baseline();
  if (baseline == nullptr || baseline == &outcome || !outcome.status.ok())
    return std::nullopt;
  return Estimate::OfDifferences(outcome.held_out_losses,
                                 baseline->held_out_losses);
}

absl::StatusOr<Comparison> Compare(
    Context& context, const ComparisonPlan& plan, const Corpus& corpus,
    absl::FunctionRef<bool(const Candidate&, int64_t steps_done)> on_step) {
  Comparison comparison = {plan, corpus.description()};
  int64_t steps_before = 0;
  for (const Candidate& candidate : plan.candidates) {
    Outcome& outcome = comparison.outcomes.emplace_back(candidate);
    outcome.candidate.layer.seed = plan.settings.layer.seed;
    outcome.status =
        TrainAllSeeds(context, plan, corpus, outcome, [&](int64_t steps) {
          return on_step(candidate, steps_before + steps);
        });
    if (absl::IsCancelled(outcome.status)) {
      return absl::CancelledError("interrupted");
    }
    steps_before += plan.seeds * plan.steps;
  }
  std::ranges::stable_sort(comparison.outcomes, {}, Rank);
  return comparison;
}

}  // namespace moe

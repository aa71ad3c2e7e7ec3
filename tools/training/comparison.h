// Trains several layers on the same data for the same number of steps, with a
// few seeds each, and measures them.

#ifndef TOOLS_TRAINING_COMPARISON_H_
#define TOOLS_TRAINING_COMPARISON_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "moe/base/context.h"
#include "moe/config/config.h"
#include "moe/training/load_statistics.h"
#include "tools/training/corpus.h"
#include "tools/training/estimate.h"
#include "tools/training/lookahead.h"
#include "tools/training/training_run.h"

namespace moe {

struct Candidate {
  std::string name;
  LayerConfig layer;
  std::optional<TrainerOptions> training = {};  // In place of the plan's.
};

struct ComparisonPlan {
  std::vector<Candidate> candidates;
  // Its layer gives only the first seed, which all the candidates share.
  RunSettings settings;
  int64_t steps = 0;
  int64_t seeds = 0;
  // The experts are taken to lie on this many nodes, in equal runs.
  int64_t nodes = 0;
  // The candidate that the others are measured against. Empty means the best.
  std::string baseline;
};

// The steps since the point before, as a mean over the seeds.
struct CurvePoint {
  int64_t step = 0;
  double training_loss = 0;
  // For each seed, at every other point and the last.
  std::vector<double> held_out_losses;
  double load_ratio = 0;
  // Of each layer, for the first seed alone: seeds number experts differently.
  std::vector<Load> loads;
};

// Means over the seeds. All but the speed are of the last interval of training.
struct RoutingFigures {
  double load_ratio = 0;
  double dead_experts = 0;         // With no token, in all layers.
  double dropped_assignments = 0;  // The share that a capacity limit removed.
  double unrouted_tokens = 0;      // The share left with no expert.
  double experts_per_token = 0;
  double nodes_per_token = 0;
  double tokens_per_second = 0;
};

struct Outcome {
  Estimate Loss() const { return Estimate::Of(held_out_losses); }

  Candidate candidate;
  // If it is an error, the figures and the curve mean nothing.
  absl::Status status;
  std::vector<double> held_out_losses;  // At the end, for each seed.
  RoutingFigures figures;
  Lookahead lookahead;
  int64_t parameters = 0;
  std::vector<CurvePoint> curve;
};

struct Comparison {
  // Null if it failed.
  const Outcome* Baseline() const;
  // Its loss minus the baseline's, seed by seed. None for the baseline itself,
  // or if either failed.
  std::optional<Estimate> Difference(const Outcome& outcome) const;

  ComparisonPlan plan;
  std::string data;  // Corpus::description().
  // The comparable ones by rising loss, then those that look ahead, then those
  // that failed.
  std::vector<Outcome> outcomes;
};

// A candidate that fails in training does not stop the others. `on_step` is
// called after each step; if it returns false, the result is a Cancelled error.
absl::StatusOr<Comparison> Compare(
    Context& context, const ComparisonPlan& plan, const Corpus& corpus,
    absl::FunctionRef<bool(const Candidate&, int64_t steps_done)> on_step);

}  // namespace moe

#endif  // TOOLS_TRAINING_COMPARISON_H_

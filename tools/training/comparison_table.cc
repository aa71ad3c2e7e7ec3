#include "tools/training/comparison_table.h"

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "tools/training/page.h"

namespace moe {
namespace {

std::string LossCell(const Estimate& loss) {
  std::string cell = absl::StrFormat("%.3f", loss.mean);
  if (loss.spread) absl::StrAppendFormat(&cell, " ± %.3f", *loss.spread);
  return cell;
}

Json::Value OrNull(std::optional<double> value) {
  return value ? Json::Value(*value) : Json::Value();
}

std::vector<std::string> Row(const Comparison& comparison,
                             const Outcome& outcome) {
  const std::optional<Estimate> difference = comparison.Difference(outcome);
  const char* none = comparison.Baseline() == &outcome ? "baseline" : "";
  const RoutingFigures& figures = outcome.figures;
  return {
      absl::StrCat(outcome.candidate.name, outcome.lookahead.any() ? " *" : ""),
      LossCell(outcome.Loss()),
      difference ? DifferenceCell(*difference) : none,
      absl::StrFormat("%.2f", figures.load_ratio),
      absl::StrFormat("%.1f", figures.dead_experts),
      absl::StrFormat("%.1f%%", 100 * figures.dropped_assignments),
      absl::StrFormat("%.1f%%", 100 * figures.unrouted_tokens),
      absl::StrFormat("%.2f", figures.experts_per_token),
      absl::StrFormat("%.2f", figures.nodes_per_token),
      absl::StrFormat("%.0f", figures.tokens_per_second)};
}

const char* Occasions(Lookahead lookahead) {
  if (!lookahead.at_inference) return "in training";
  return lookahead.in_training ? "in training and at inference"
                               : "at inference";
}

Json::Value ToJson(const CurvePoint& point) {
  Json::Value json;
  json["step"] = point.step;
  json["training_loss"] = point.training_loss;
  if (!point.held_out_losses.empty())
    json["held_out_loss"] = Estimate::Of(point.held_out_losses).mean;
  json["load_ratio"] = point.load_ratio;
  return json;
}

}  // namespace

std::string DescribeBudget(const Comparison& comparison) {
  const ComparisonPlan& plan = comparison.plan;
  const auto count = [](int64_t n, const char* noun) {
    return absl::StrCat(n, " ", noun, n == 1 ? "" : "s");
  };
  return absl::StrCat(count(plan.settings.layers, "layer"), ", ",
                      count(plan.steps, "step"), " of ",
                      plan.settings.sequences * TextBatch::kSequenceLength,
                      " tokens, ", count(plan.seeds, "seed"), ", ",
                      count(plan.nodes, "node"), "; on ", comparison.data);
}

std::vector<std::vector<std::string>> TableCells(const Comparison& comparison) {
  std::vector<std::vector<std::string>> rows = {
      {"router", "held-out loss", "difference", "load ratio", "dead", "dropped",
       "unrouted", "experts", "nodes", "tokens/s"}};
  for (const Outcome& outcome : comparison.outcomes) {
    rows.push_back(outcome.status.ok() ? Row(comparison, outcome)
                                       : std::vector<std::string>{
                                             outcome.candidate.name, "failed"});
    rows.back().resize(rows.front().size());
  }
  return rows;
}

std::vector<std::string> TableNotes(const Comparison& comparison) {
  std::vector<std::string> notes;
  for (const Outcome& outcome : comparison.outcomes) {
    const std::string& name = outcome.candidate.name;
    if (!outcome.status.ok()) {
      notes.push_back(
          absl::StrCat(name, " failed: ", outcome.status.message()));
    } else if (outcome.lookahead.any()) {
      notes.push_back(absl::StrCat("* ", name, " looks at later tokens ",
                                   Occasions(outcome.lookahead),
                                   ", so its loss is not comparable."));
    }
  }
  const auto noisy = [&](const Outcome& outcome) {
    const std::optional<Estimate> difference = comparison.Difference(outcome);
    return difference && difference->WithinNoise();
  };
  if (std::ranges::any_of(comparison.outcomes, noisy)) {
    notes.push_back(NoiseNote(comparison.Baseline()->candidate.name, "seed",
                              comparison.plan.seeds));
  }
  return notes;
}

Json::Value ToJson(const Comparison& comparison, const Outcome& outcome) {
  Json::Value json;
  json["name"] = outcome.candidate.name;
  json["config"] = outcome.candidate.layer.ToJson();
  if (!outcome.status.ok()) {
    json["error"] = std::string(outcome.status.message());
    return json;
  }
  json["parameters"] = outcome.parameters;
  json["held_out_loss"] = outcome.Loss().mean;
  json["held_out_loss_spread"] = OrNull(outcome.Loss().spread);
  if (const Outcome* baseline = comparison.Baseline())
    json["baseline"] = baseline->candidate.name;
  if (const std::optional<Estimate> difference =
          comparison.Difference(outcome)) {
    json["difference"] = difference->mean;
    json["difference_margin"] = OrNull(difference->margin);
    json["within_noise"] = difference->WithinNoise();
  }
  for (const double loss : outcome.held_out_losses) {
    json["held_out_losses"].append(loss);
  }
  const RoutingFigures& figures = outcome.figures;
  json["load_ratio"] = figures.load_ratio;
  json["dead_experts"] = figures.dead_experts;
  json["dropped_assignments"] = figures.dropped_assignments;
  json["unrouted_tokens"] = figures.unrouted_tokens;
  json["experts_per_token"] = figures.experts_per_token;
  json["nodes_per_token"] = figures.nodes_per_token;
  json["tokens_per_second"] = figures.tokens_per_second;
  json["looks_ahead_in_training"] = outcome.lookahead.in_training;
  json["looks_ahead_at_inference"] = outcome.lookahead.at_inference;
  for (const CurvePoint& point : outcome.curve) {
    json["curve"].append(ToJson(point));
  }
  return json;
}

}  // namespace moe

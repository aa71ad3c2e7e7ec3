// `moe compare`: trains several routers alike, and prints how they did.

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "moe/base/names.h"
#include "moe/base/status.h"
#include "moe/config/json.h"
#include "moe/io/output_file.h"
#include "tools/cli/command.h"
#include "tools/cli/interrupt_watch.h"
#include "tools/cli/layer_flags.h"
#include "tools/cli/output_path.h"
#include "tools/cli/progress_bar.h"
#include "tools/cli/sweep.h"
#include "tools/cli/text.h"
#include "tools/cli/training_flags.h"
#include "tools/training/comparison.h"
#include "tools/training/comparison_table.h"
#include "tools/training/page.h"
#include "tools/training/report.h"

namespace moe::cli {
namespace {

constexpr int64_t kDefaultSteps = 500;
constexpr int64_t kDefaultSeeds = 3;
constexpr int64_t kMostSeeds = 1000;
constexpr int64_t kDefaultNodes = 4;

struct CompareFlags {
  void AddTo(Parser& parser) {
    parser.Add("--seeds", &seeds, "N",
               "the number of runs of each router (default: 3)");
    parser.Add("--baseline", &baseline, "CONFIG",
               "what to measure the differences from (default: the best)");
    parser.Add("--set", &settings, "KEY=A,B",
               "train each router with each value of a key, such as scale, "
               "experts.count or learning-rate");
    parser.Add("--report", &report, "FILE",
               "an HTML page to write, with charts");
    parser.AddSwitch("--json", &json,
                     "print one JSON object a line, instead of the table");
    parser.Add("--steps", &training.steps, "N",
               "the number of steps in each run (default: 500, or fewer for a "
               "short text)");
    parser.Add(
        "--nodes", &nodes, "N",
        "the number of nodes that the experts are taken to lie on (default: "
        "the first node_groups among the configs, or else 4)");
    training.AddTo(parser);
    layer.AddMachineTo(parser);  // The operands take the place of --router.
  }

  std::optional<int64_t> seeds;
  std::string baseline;
  std::vector<std::string> settings;
  std::string report;
  bool json = false;
  std::optional<int64_t> nodes;
  TrainingFlags training;
  LayerFlags layer;
};

// `name` is that of a router or else of a config file.
absl::StatusOr<LayerConfig> ConfigNamed(const std::string& name) {
  const absl::Status router = Registry<Router>::Global().Find(name).status();
  if (router.ok()) return SmallLayerConfig(name);
  absl::StatusOr<LayerConfig> config = LayerConfig::FromFile(name);
  if (absl::IsNotFound(config.status()) &&
      name.find_first_of("./") == std::string::npos) {
    return UsageError(router.message());
  }
  return config;
}

absl::StatusOr<std::vector<Candidate>> ChooseCandidates(
    const CompareFlags& flags, Operands operands) {
  std::vector<std::string> names(operands.begin(), operands.end());
  if (names.empty()) names = Registry<Router>::Global().Names();
  // It may name a row that --set makes.
  const bool listed = std::ranges::any_of(names, [&](const std::string& name) {
    return flags.baseline == name || flags.baseline.starts_with(name + " ");
  });
  if (!flags.baseline.empty() && !listed) names.push_back(flags.baseline);
  std::vector<Candidate> candidates;
  for (const std::string& name : names) {
    MOE_ASSIGN_OR_RETURN(const LayerConfig written, ConfigNamed(name));
    const absl::StatusOr<LayerConfig> config = flags.layer.Apply(written);
    if (IsUsageError(config.status())) return config.status();
    // A router that does not suit the built-in layer gets a row that says so.
    if (!operands.empty()) MOE_RETURN_IF_ERROR(Within(name, config.status()));
    candidates.push_back({Printable(name), config.value_or(written)});
  }
  return candidates;
}

// The candidate of that name, or else the first that --set made of it.
absl::StatusOr<std::string> BaselineAmong(std::span<const Candidate> candidates,
                                          const std::string& name) {
  std::vector<std::string> names;
  for (const Candidate& candidate : candidates) names.push_back(candidate.name);
  if (name.empty() || std::ranges::count(names, name) > 0) return name;
  for (const std::string& variant : names) {
    if (variant.starts_with(name + " ")) return variant;
  }
  return UsageError(UnknownName("baseline", name, names));
}

int64_t NodesOf(std::span<const Candidate> candidates) {
  for (const Candidate& candidate : candidates) {
    const Json::Value& groups = candidate.layer.router.options["node_groups"];
    if (groups.isInt() && groups.asInt() > 1) return groups.asInt();
  }
  return kDefaultNodes;
}

absl::StatusOr<ComparisonPlan> ChoosePlan(const CompareFlags& flags,
                                          Operands operands,
                                          const Corpus& corpus) {
  ComparisonPlan plan;
  MOE_ASSIGN_OR_RETURN(plan.candidates, ChooseCandidates(flags, operands));
  MOE_ASSIGN_OR_RETURN(plan.settings,
                       flags.training.Apply({plan.candidates.front().layer}));
  MOE_ASSIGN_OR_RETURN(plan.candidates, Sweep(plan.candidates, flags.settings,
                                              plan.settings.training));
  MOE_ASSIGN_OR_RETURN(
      plan.baseline, BaselineAmong(plan.candidates, Printable(flags.baseline)));
  MOE_ASSIGN_OR_RETURN(
      plan.steps,
      CountFlag("--steps", flags.training.steps,
                corpus.SuitableSteps(plan.settings.sequences, kDefaultSteps),
                kMostSteps));
  MOE_ASSIGN_OR_RETURN(
      plan.seeds, CountFlag("--seeds", flags.seeds, kDefaultSeeds, kMostSeeds));
  MOE_ASSIGN_OR_RETURN(
      plan.nodes, CountFlag("--nodes", flags.nodes, NodesOf(plan.candidates),
                            kMostExperts));
  return plan;
}

void PrintTable(const Comparison& comparison) {
  absl::PrintF("%s\n\n%s", Printable(DescribeBudget(comparison)),
               TextTable(TableCells(comparison)));
  std::string_view gap = "\n";
  for (const std::string& note : TableNotes(comparison)) {
    absl::PrintF("%s%s\n", std::exchange(gap, ""), Printable(note));
  }
}

absl::StatusOr<Comparison> RunWithProgress(const ComparisonPlan& plan,
                                           const Corpus& corpus) {
  const InterruptWatch watch;
  Context context(plan.settings.layer.backend.threads);
  ProgressBar bar("training",
                  std::ssize(plan.candidates) * plan.seeds * plan.steps);
  return Compare(context, plan, corpus,
                 [&](const Candidate& candidate, int64_t steps_done) {
                   bar.Update(steps_done, candidate.name);
                   return !watch.interrupted();
                 });
}

absl::Status CompareRouters(const CompareFlags& flags, Operands operands) {
  const std::string& text = flags.training.text;
  MOE_ASSIGN_OR_RETURN(const Corpus corpus,
                       text.empty() ? Corpus::Synthetic(Dependence::kBySource)
                                    : Corpus::FromFile(text));
  MOE_ASSIGN_OR_RETURN(const ComparisonPlan plan,
                       ChoosePlan(flags, operands, corpus));
  const std::string& report = flags.report;
  std::vector<std::string> inputs(operands.begin(), operands.end());
  inputs.insert(inputs.end(), {text, flags.baseline});
  MOE_RETURN_IF_ERROR(CheckOutputPath(report, Content::kText, inputs));
  MOE_ASSIGN_OR_RETURN(const Comparison comparison,
                       RunWithProgress(plan, corpus));
  if (flags.json) {
    for (const Outcome& outcome : comparison.outcomes) {
      absl::PrintF("%s\n", ToJsonText(ToJson(comparison, outcome)));
    }
  } else {
    PrintTable(comparison);
  }
  if (!report.empty()) {
    MOE_RETURN_IF_ERROR(WriteFile(report, ReportPage(comparison)));
  }
  const Outcome& last = comparison.outcomes.back();
  return Within(last.candidate.name + " failed", last.status);
}

}  // namespace

MOE_REGISTER_COMMAND({
    .name = "compare",
    .summary = "trains several routers on the same data and compares them",
    .details = "Each CONFIG is a layer's config file, or the name of a router "
               "for the\n"
               "built-in layer. With none, every router is trained.",
    .operands = "[CONFIG...]",
    .most_operands = SIZE_MAX,
    .bind = Bind<CompareFlags, CompareRouters>,
});

}  // namespace moe::cli

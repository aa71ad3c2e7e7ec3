// moe run: one forward pass, and a backward pass if the input has a gradient.
// On ranks, the first holds all the tokens, so that even a router that looks at
// the whole batch gives the file that one process writes.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/strings/str_format.h"
#include "moe/base/memory.h"
#include "moe/io/safetensors_writer.h"
#include "tools/bench/stopwatch.h"
#include "tools/cli/command.h"
#include "tools/cli/describe.h"
#include "tools/cli/job.h"
#include "tools/cli/layer_flags.h"
#include "tools/cli/output_path.h"
#include "tools/cli/run_input.h"
#include "tools/cli/text.h"

namespace moe::cli {
namespace {

constexpr int64_t kSeededTokens = 256;

struct RunFlags {
  void AddTo(Parser& parser) {
    parser.Add(
        "--input", &input, "FILE",
        "safetensors with `input` [T, H], and optionally `grad_output` [T, H], "
        "`input_ids` [T] and `mask` [T] (default: seeded tokens)");
    parser.Add(
        "--output", &output, "FILE",
        "safetensors to write, with `output`, `topk_ids` and `topk_weights`; "
        "given `grad_output`, also `grad_input` and `grad.router`");
    layer.AddTo(parser);
    layer.AddMemoryTo(parser);
  }

  std::string input;
  std::string output;
  LayerFlags layer;
};

struct Results {
  Cache cache;
  std::vector<float> output;
  std::vector<float> grad_input;
  std::vector<float> grad_router;
  double seconds = 0;  // Of a forward pass.
};

// The median of as many passes as fit in a moment. One slow pass is enough.
absl::Status TimeForward(const MoELayer& layer, Context& context,
                         const RunInput& input, Results& results) {
  constexpr double kBudgetSeconds = 0.2;
  constexpr size_t kMostPasses = 9;
  MOE_RETURN_IF_ERROR(
      CheckMemory("the output", input.x.size() * sizeof(float)));
  results.output.resize(input.x.size());
  const Tensor y(results.output.data(), input.tokens, input.d_model);
  std::vector<double> seconds;
  const bench::Stopwatch all;
  for (bool more = true; more;) {
    const bench::Stopwatch pass;
    MOE_RETURN_IF_ERROR(
        layer.Forward(context, input.AsBatch(), y, &results.cache));
    seconds.push_back(pass.Seconds());
    MOE_ASSIGN_OR_RETURN(more, OnAnyRank(RanksOf(layer.partition()), "timing",
                                         seconds.size() < kMostPasses &&
                                             all.Seconds() < kBudgetSeconds));
  }
  results.seconds = bench::Median(seconds);
  return absl::OkStatus();
}

absl::Status Differentiate(const MoELayer& layer, Context& context,
                           ConstTensor grad_output, Results& results) {
  MOE_ASSIGN_OR_RETURN(const Parameter* router,
                       layer.parameters().Find("router.weight"));
  Gradients gradients;
  gradients.Track(*router);
  MOE_RETURN_IF_ERROR(CheckMemory("the input's gradient",
                                  results.output.size() * sizeof(float)));
  results.grad_input.resize(results.output.size());
  MOE_RETURN_IF_ERROR(layer.Backward(
      context, results.cache, grad_output,
      {results.grad_input.data(), grad_output.rows, grad_output.cols},
      gradients));
  const std::span<const float> values = gradients.Of(*router);
  results.grad_router.assign(values.begin(), values.end());
  return absl::OkStatus();
}

absl::Status WriteResults(const std::string& path, const MoELayer& layer,
                          const RunInput& input, const Results& results) {
  const TopKTable table(results.cache.routing(), layer.top_k());
  SafetensorsWriter writer;
  writer.Add("output", {input.tokens, input.d_model}, results.output);
  writer.Add("topk_ids", {input.tokens, table.width}, table.ids);
  writer.Add("topk_weights", {input.tokens, table.width}, table.weights);
  if (input.grad_output) {
    writer.Add("grad_input", {input.tokens, input.d_model}, results.grad_input);
    writer.Add("grad.router", {layer.routing_choices(), input.d_model},
               results.grad_router);
  }
  return writer.Write(path);
}

void PrintRouting(const MoELayer& layer, const Routing& routing) {
  constexpr int64_t kTokensShown = 4;
  const TopKTable table(routing, layer.top_k());
  absl::PrintF("\nRouting, as expert:weight\n");
  for (int64_t t = 0; t < std::min(routing.tokens(), kTokensShown); ++t) {
    std::string choices;
    for (int64_t i = t * table.width;
         i < (t + 1) * table.width && table.ids[i] >= 0; ++i) {
      absl::StrAppendFormat(&choices, "%s%d:%.3f", choices.empty() ? "" : " ",
                            table.ids[i], table.weights[i]);
    }
    absl::PrintF("%s", Field(absl::StrCat("token ", t),
                             choices.empty() ? "none" : choices));
  }
  const std::vector<int64_t> load = routing.Load(layer.routing_choices());
  absl::PrintF("\nExpert load, in tokens\n%s%s", LoadChart(load),
               RankLoadText(layer.partition(), load));
}

void PrintOutcome(const RunInput& input, const Results& results) {
  int64_t not_finite = 0;
  for (int64_t t = 0; t < input.tokens; ++t) {
    not_finite += !std::ranges::all_of(
        std::span(results.output).subspan(t * input.d_model, input.d_model),
        [](float value) { return std::isfinite(value); });
  }
  if (not_finite > 0)
    absl::PrintF("\nTokens whose output is not finite: %d\n", not_finite);
  const int64_t real = input.tokens - std::ranges::count(input.mask, 0);
  absl::PrintF(
      "\nSpeed: %s tokens in %.3f ms, %s tokens/s\n", CountText(real),
      results.seconds * 1e3,
      CountText(std::llround(static_cast<double>(real) / results.seconds)));
}

absl::StatusOr<RunInput> ReadInput(const std::string& source,
                                   const LayerConfig& config) {
  const Job& job = Job::Current();
  RunInput input{.d_model = config.d_model};
  if (job.is_first_rank()) {
    MOE_ASSIGN_OR_RETURN(
        input, source.empty() ? RunInput::Seeded(config, kSeededTokens)
                              : RunInput::FromFile(source, config.d_model));
  }
  MOE_ASSIGN_OR_RETURN(const bool backward,
                       OnAnyRank(job.ranks.get(), "reading the input",
                                 input.grad_output.has_value()));
  if (backward && !job.is_first_rank()) input.grad_output.emplace();
  return input;
}

absl::Status Run(const RunFlags& flags, Operands /*operands*/) {
  const std::string& source = flags.input;
  const std::string output = Job::Current().is_first_rank() ? flags.output : "";
  MOE_ASSIGN_OR_RETURN(const ChosenLayer chosen, flags.layer.Choose());
  MOE_RETURN_IF_ERROR(
      CheckOutputPath(output, Content::kResults,
                      {source, flags.layer.config, Job::Current().place_by},
                      flags.layer.model));
  MOE_ASSIGN_OR_RETURN(const RunInput input, ReadInput(source, chosen.config));
  MOE_ASSIGN_OR_RETURN(const MoELayer layer, chosen.Create(Combine::kRows));
  Context context = layer.NewContext();
  Results results{Cache(input.grad_output ? Cache::Keep::kActivations
                                          : Cache::Keep::kRouting)};
  MOE_RETURN_IF_ERROR(Within(source.empty() ? "the seeded input" : source,
                             TimeForward(layer, context, input, results)));
  if (input.grad_output) {
    MOE_RETURN_IF_ERROR(Differentiate(
        layer, context,
        {input.grad_output->data(), input.tokens, input.d_model}, results));
  }
  if (!output.empty())
    MOE_RETURN_IF_ERROR(WriteResults(output, layer, input, results));

  absl::PrintF("Layer: %s\n%s%s", Printable(chosen.origin),
               DescribeLayer(layer.config(), layer.Summary()),
               Field("backend", absl::StrCat(layer.config().backend.type,
                                             ", threads=", context.workers())));
  PrintRouting(layer, results.cache.routing());
  PrintOutcome(input, results);
  absl::PrintF("%s", chosen.PagingText());
  if (!output.empty()) absl::PrintF("Wrote %s\n", Printable(output));
  return absl::OkStatus();
}

MOE_REGISTER_COMMAND({
    .name = "run",
    .summary = "runs a layer, and prints its routing, load and speed",
    .details = "With no flags it runs a built-in layer. Given both --model and "
               "--config, it\n"
               "runs the model's weights under that config.",
    .bind = Bind<RunFlags, Run>,
});

}  // namespace
}  // namespace moe::cli

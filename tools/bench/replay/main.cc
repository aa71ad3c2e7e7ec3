// Models how well a forward pass would use 16 and 64 cores. See trace.h.
//
//   ./bazelw run //tools/bench/replay -- [WEIGHTS [TOKENS [CONFIG_JSON]]]

#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "moe/base/status.h"
#include "moe/device/transfer.h"
#include "moe/layer/layer.h"
#include "moe/simd/rows.h"
#include "tools/bench/replay/trace.h"

namespace moe::bench {
namespace {

constexpr std::string_view kDefaultConfig = R"({"d_model": 2048,
    "router": {"top_k": 8}, "experts": {"count": 128, "hidden": 768}})";
constexpr int kWarmUps = 2;
constexpr int kRounds = 7;

struct Machine {
  explicit Machine(int workers)
      : executor(std::make_shared<TracingExecutor>(workers)),
        context(executor) {}

  std::shared_ptr<TracingExecutor> executor;
  Context context;
  std::vector<Trace> traces;
  size_t clearing_stages = 0;
  size_t router_stages = 0;
};

double WorkOf(const Trace& trace) {
  double work = 0;
  for (const Stage& stage : trace) work += stage.Work();
  return work;
}

void Print(const Machine& machine, double one_worker) {
  const int workers = machine.executor->workers();
  const Trace trace = MedianOf(machine.traces);
  absl::PrintF("\nModel of %d workers\n%-10s %6s %10s %10s %10s %11s\n",
               workers, "stage", "tasks", "serial us", "work ms", "model us",
               "efficiency");
  double total = 0;
  for (size_t s = 0; s < trace.size(); ++s) {
    const double seconds = Replay(trace[s], workers);
    total += seconds;
    const char* part = s < machine.clearing_stages ? "clear"
                       : s < machine.clearing_stages + machine.router_stages
                           ? "router"
                       : s + 1 < trace.size() ? "experts"
                                              : "end";
    absl::PrintF("%2d %-7s %6d %10.1f %10.3f %10.1f %10.0f%%\n", s + 1, part,
                 trace[s].tasks.size(), trace[s].serial * 1e6,
                 trace[s].Work() * 1e3, seconds * 1e6,
                 100 * trace[s].Work() / (workers * seconds));
  }
  absl::PrintF(
      "Modelled efficiency on %d workers: %.1f%% (%.2f ms; cutting the work up "
      "makes it %.3f times as long)\n",
      workers, 100 * one_worker / (workers * total), total * 1e3,
      WorkOf(trace) / one_worker);
}

absl::Status Measure(std::string_view weights, int64_t tokens,
                     std::string_view config_text) {
  MOE_ASSIGN_OR_RETURN(LayerConfig config, LayerConfig::FromText(config_text));
  const std::optional<Format> format = Format::FromName(weights);
  if (!format) return Invalid("there is no format named \"", weights, "\"");
  config.experts.weights = *format;
  MOE_ASSIGN_OR_RETURN(const MoELayer layer, MoELayer::Create(config));
  std::vector<float> x(tokens * config.d_model);
  std::vector<float> y(x.size());
  FillRandom(RandomKey(1), 0, 1, x);
  const Batch batch = {.x = {x.data(), tokens, config.d_model}};

  absl::Status status;
  Machine machines[] = {Machine(1), Machine(16), Machine(64)};
  Cache cache(Cache::Keep::kRouting);
  const Tensor output(y.data(), tokens, config.d_model);
  for (Machine& machine : machines) {
    // Each part's stages, less its serial end. A pass clears its output,
    // routes, and then sorts and multiplies.
    const auto stages = [&](const auto& part) {
      return machine.executor->Record([&] { status.Update(part()); }).size() -
             1;
    };
    Context& context = machine.context;
    machine.clearing_stages = stages([&] {
      FillWithZeros(context, output);
      return absl::OkStatus();
    });
    machine.router_stages =
        stages([&] { return layer.Route(context, batch, cache); });
  }
  // In turns, so that a slow spell of this machine falls on all alike.
  for (int round = -kWarmUps; round < kRounds; ++round) {
    for (Machine& machine : machines) {
      const Trace trace = machine.executor->Record([&] {
        status.Update(layer.Forward(machine.context, batch, output));
      });
      MOE_RETURN_IF_ERROR(status);
      if (round >= 0) machine.traces.push_back(trace);
    }
  }
  const double one_worker = WorkOf(MedianOf(machines[0].traces));
  absl::PrintF(
      "%d tokens, %s: %.1f ms on one worker.\nThe rest is a model, from task "
      "times on one core. It leaves out shared memory bandwidth.\n",
      tokens, weights, one_worker * 1e3);
  Print(machines[1], one_worker);
  Print(machines[2], one_worker);
  return absl::OkStatus();
}

}  // namespace
}  // namespace moe::bench

int main(int argc, char** argv) {
  int64_t tokens = 512;
  if (argc > 4 ||
      (argc > 2 && (!absl::SimpleAtoi(argv[2], &tokens) || tokens < 1))) {
    absl::FPrintF(stderr, "usage: replay [WEIGHTS [TOKENS [CONFIG_JSON]]]\n");
    return 2;
  }
  const absl::Status status = moe::CatchFailures([&] {
    return moe::bench::Measure(argc > 1 ? argv[1] : "bf16", tokens,
                               argc > 3 ? argv[3] : moe::bench::kDefaultConfig);
  });
  if (!status.ok()) absl::FPrintF(stderr, "%s\n", status.message());
  return status.ok() ? 0 : 1;
}

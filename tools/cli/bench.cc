// `moe bench`: times a layer, and shows its share of the roofline.

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdio>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "moe/base/memory.h"
#include "moe/base/names.h"
#include "moe/config/json.h"
#include "moe/kernels/cpu.h"
#include "tools/bench/device_ceilings.h"
#include "tools/bench/device_workload.h"
#include "tools/bench/measure.h"
#include "tools/cli/command.h"
#include "tools/cli/job.h"
#include "tools/cli/layer_flags.h"
#include "tools/cli/text.h"

namespace moe::cli {
namespace {

struct BenchFlags {
  void AddTo(Parser& parser) {
    parser.Add("--tokens", &tokens, "N,N,...",
               "tokens in each batch to time (default: " + tokens + ")");
    parser.AddSwitch("--backward", &backward, "time forward and backward");
    parser.AddSwitch("--train", &train,
                     "time forward, backward and an AdamW step");
    parser.AddSwitch("--router-only", &router_only,
                     "time the step from logits to experts and weights");
    parser.Add("--hot-share", &hot_share, "SHARE",
               "the share of the tokens to send to expert 0, to skew the load");
    parser.Add("--simd", &simd, "TARGET",
               "use this SIMD target instead of the best, such as avx2");
    parser.Add("--seconds", &seconds, "S",
               "the least time to spend on each batch size (default: 0.5)");
    parser.AddSwitch("--json", &json, "print one JSON object a line");
    layer.AddTo(parser);
    layer.AddMemoryTo(parser);
  }

  std::string tokens = "1,8,32,128,512";
  bool backward = false;
  bool train = false;
  bool router_only = false;
  std::optional<double> hot_share = 0;
  std::string simd;
  std::optional<double> seconds = 0.5;
  bool json = false;
  LayerFlags layer;
};

absl::StatusOr<std::vector<int64_t>> ReadTokenCounts(std::string_view list) {
  std::vector<int64_t> counts;
  for (const std::string_view text : absl::StrSplit(list, ',')) {
    int32_t count = 0;
    if (!absl::SimpleAtoi(text, &count) || count < 1) {
      return UsageError(absl::StrCat(
          "--tokens has \"", Printable(text),
          "\", but takes positive integers below 2^31, as in 1,8,512"));
    }
    counts.push_back(count);
  }
  return counts;
}

absl::Status ChooseSimdTarget(const std::string& wanted) {
  if (UseInstructionSet(absl::AsciiStrToLower(wanted))) return absl::OkStatus();
  return UsageError(absl::StrCat(
      "--simd: ",
      UnknownName("target for this CPU", wanted, InstructionSets())));
}

absl::Status CheckFlags(const BenchFlags& flags) {
  if (std::ranges::count(
          std::array{flags.backward, flags.train, flags.router_only}, true) >
      1) {
    return UsageError(
        "--backward, --train and --router-only exclude each other");
  }
  MOE_RETURN_IF_ERROR(CheckRange("--hot-share", *flags.hot_share, 0, 1));
  return CheckRange("--seconds", *flags.seconds, 0, 3600);
}

int RankCount() {
  const Job& job = Job::Current();
  return job.ranks == nullptr ? 1 : job.ranks->size();
}

void PrintJson(int64_t tokens, const bench::Measurement& measured, int threads,
               bool on_device) {
  Json::Value row;
  row["tokens"] = tokens;
  row["ms"] = measured.seconds * 1e3;
  row["roofline_ms"] = measured.roofline_seconds() * 1e3;
  row["runs"] = measured.runs;
  row["peak_gops"] = measured.peak / 1e9;
  row["bandwidth_gbs"] = measured.bandwidth / 1e9;
  if (measured.graph_seconds > 0)
    row["graph_ms"] = measured.graph_seconds * 1e3;
  if (!on_device) row["simd"] = absl::AsciiStrToUpper(InstructionSetName());
  row["threads"] = threads;
  row["ranks"] = RankCount();
  row["sent_bytes_per_token"] =
      measured.sent_bytes / static_cast<double>(tokens);
  if (measured.activation_bytes > 0)
    row["activation_bytes"] = measured.activation_bytes;
  absl::PrintF("%s\n", ToJsonText(row));
}

void PrintRow(int64_t tokens, const bench::Measurement& measured) {
  absl::PrintF("%7d %10.4f %9.0f %10.4f %5.0f%% %-8s %7.0f %6.1f", tokens,
               measured.seconds * 1e3,
               measured.seconds * 1e9 / static_cast<double>(tokens),
               measured.roofline_seconds() * 1e3,
               100 * measured.roofline_seconds() / measured.seconds,
               measured.compute_seconds() > measured.memory_seconds()
                   ? "compute"
                   : "memory",
               measured.peak / 1e9, measured.bandwidth / 1e9);
  if (RankCount() > 1)
    absl::PrintF(" %10.0f", measured.sent_bytes / static_cast<double>(tokens));
  if (measured.graph_seconds > 0) {
    absl::PrintF("  graph %.4f ms, %.0f%%", measured.graph_seconds * 1e3,
                 100 * measured.roofline_seconds() / measured.graph_seconds);
  }
  if (measured.activation_bytes > 0)
    absl::PrintF("  keeps %s", BytesText(measured.activation_bytes));
  absl::PrintF("\n");
}

void PrintHeading(const ChosenLayer& chosen, int threads, bool on_device) {
  const LayerConfig& config = chosen.config;
  absl::PrintF("%s: d_model %d, %d experts of width %d, top %d\n",
               chosen.origin, config.d_model, config.experts.count,
               config.experts.hidden, config.router.top_k);
  absl::PrintF(
      "%s, %s weights, %s backend, %s, threads: %d%s\n\n", config.router.type,
      config.experts.weights.name(), config.backend.type,
      on_device ? "tensors on the device"
                : absl::AsciiStrToUpper(InstructionSetName()),
      threads,
      RankCount() > 1 ? absl::StrCat(" on each of ", RankCount(), " ranks")
                      : "");
  absl::PrintF("%7s %10s %9s %10s %6s %-8s %7s %6s%s\n", "tokens", "ms",
               "ns/token", "roofline", "share", "bound by", "GOP/s", "GB/s",
               RankCount() > 1 ? " sent/token" : "");
}

struct Rig {
  std::unique_ptr<bench::Workload> workload;
  std::unique_ptr<bench::Ceilings> ceilings;
};

absl::StatusOr<Rig> RigFor(Context& context, MoELayer layer,
                           int64_t most_tokens, const BenchFlags& flags) {
  const bench::WorkloadOptions options = {most_tokens, *flags.hot_share,
                                          flags.train};
  const bool backward = options.step || flags.backward;
  Rig rig;
  if (layer.device() != nullptr) {
    if (flags.router_only || !flags.simd.empty()) {
      return UsageError(
          "--router-only and --simd are for a backend on the CPU");
    }
    auto ceilings = std::make_unique<bench::DeviceCeilings>(context, layer);
    MOE_ASSIGN_OR_RETURN(
        rig.workload, bench::DeviceWorkload(std::move(layer), options, backward,
                                            ceilings->beyond_caches()));
    rig.ceilings = std::move(ceilings);
    return rig;
  }
  const Format format = layer.config().experts.weights;
  auto* create = backward ? bench::TrainingWorkload : bench::ForwardWorkload;
  if (flags.router_only) create = bench::RouterWorkload;
  MOE_ASSIGN_OR_RETURN(rig.workload, create(std::move(layer), options));
  rig.ceilings = std::make_unique<bench::HostCeilings>(context, format);
  return rig;
}

absl::Status Bench(const BenchFlags& flags, Operands /*operands*/) {
  MOE_RETURN_IF_ERROR(CheckFlags(flags));
  // The process may go on, as Python's does.
  const absl::Cleanup all_targets = [] { UseInstructionSet(""); };
  MOE_RETURN_IF_ERROR(ChooseSimdTarget(flags.simd));
  MOE_ASSIGN_OR_RETURN(const std::vector<int64_t> counts,
                       ReadTokenCounts(flags.tokens));
  MOE_ASSIGN_OR_RETURN(const ChosenLayer chosen, flags.layer.Choose());
  if (chosen.cache != nullptr && flags.train)
    return UsageError("--train needs all the experts in memory");
  MOE_ASSIGN_OR_RETURN(MoELayer layer, chosen.Create());
  Context context = layer.NewContext();
  const bool on_device = layer.device() != nullptr;
  MOE_ASSIGN_OR_RETURN(const Rig rig, RigFor(context, std::move(layer),
                                             std::ranges::max(counts), flags));

  if (!flags.json) PrintHeading(chosen, context.workers(), on_device);
  for (const int64_t tokens : counts) {
    MOE_ASSIGN_OR_RETURN(
        const bench::Measurement measured,
        bench::Measure(context, *rig.workload, tokens, *rig.ceilings,
                       *flags.seconds, Job::Current().ranks.get()));
    if (flags.json) {
      PrintJson(tokens, measured, context.workers(), on_device);
    } else {
      PrintRow(tokens, measured);
    }
    std::fflush(stdout);
  }
  if (!flags.json) absl::PrintF("%s", chosen.PagingText());
  return absl::OkStatus();
}

MOE_REGISTER_COMMAND({
    .name = "bench",
    .summary = "times a layer against this machine's roofline",
    .details =
        "The roofline is the longer of two times: the experts' operations at "
        "the peak\n"
        "rate (GOP/s), and the weights of the experts used at the memory "
        "bandwidth\n"
        "(GB/s). Both rates are measured between the runs. Times are medians.\n"
        "On a GPU the rates are those of a dense GEMM and of a copy or a read, "
        "and\n"
        "small batches are also replayed from a CUDA graph.\n"
        "Under moe_mpi, sent/token is the bytes that pass between ranks for a "
        "token.",
    .bind = Bind<BenchFlags, Bench>,
});

}  // namespace
}  // namespace moe::cli

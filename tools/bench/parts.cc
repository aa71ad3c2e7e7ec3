#include "tools/bench/parts.h"

#include <algorithm>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "moe/base/status.h"
#include "moe/simd/rows.h"
#include "tools/bench/stopwatch.h"

namespace moe::bench {
namespace {

absl::StatusOr<MoELayer> CopyOf(const MoELayer& layer) {
  return MoELayer::Create(
      layer.config(),
      [&](Context& context, Parameter& parameter) -> absl::Status {
        MOE_ASSIGN_OR_RETURN(const Parameter* original,
                             layer.parameters().Find(parameter.spec().name));
        return parameter.WriteEncoded(
            context, [&](RowRange range, uint32_t* words, int /*worker*/) {
              original->ReadEncoded(range, words);
              return absl::OkStatus();
            });
      },
      layer.partition() == nullptr ? Parallelism()
                                   : layer.partition()->parallelism);
}

}  // namespace

Batches::Batches(const MoELayer& layer, int64_t width,
                 const WorkloadOptions& options, uint64_t first)
    : experts_(layer.routing_choices()),
      top_k_(layer.top_k()),
      width_(width),
      hot_share_(options.hot_share),
      ranks_(RanksOf(layer.partition())),
      values_(options.most_tokens * width * SizeOf(DType::kF32)),
      token_ids_(options.most_tokens),
      made_(first) {}

Batch Batches::Next(int64_t tokens) {
  RandomKey key(++made_);
  if (ranks_ != nullptr) {
    key = key.Split(ranks_->rank());
    tokens = ranks_->ShareOf(tokens);
  }
  FillRandom(key, 0, 1, std::span(values_.As<float>(), tokens * width_));
  for (int64_t t = 0; t < tokens; ++t)
    token_ids_[t] = static_cast<int32_t>(key.Bits(t) % 256);
  return {.x = {values_.As<float>(), tokens, width_},
          .token_ids = std::span(token_ids_).first(tokens),
          .random_counter = made_,
          .replay = hot_share_ > 0 ? SkewedRouting(key.Split("skew"), tokens)
                                   : nullptr};
}

const Routing* Batches::SkewedRouting(RandomKey key, int64_t tokens) {
  skewed_ = {};
  for (int64_t t = 0; t < tokens; ++t) {
    const auto start = static_cast<int64_t>(key.Split(t).Bits(0) % experts_);
    const bool has_first = start == 0 || start + top_k_ > experts_;
    const bool hot = key.Uniform(t) < hot_share_ && !has_first;
    for (int64_t k = 0; k < top_k_; ++k) {
      skewed_.experts.push_back(
          hot && k == 0 ? 0 : static_cast<int32_t>((start + k) % experts_));
    }
    skewed_.offsets.push_back(std::ssize(skewed_.experts));
  }
  replay_ = skewed_;
  return &replay_;
}

absl::StatusOr<RunResult> Timed(const MoELayer& layer,
                                absl::FunctionRef<absl::Status()> body) {
  Ranks* ranks = RanksOf(layer.partition());
  const auto meet = [&] {
    return ranks == nullptr ? absl::OkStatus() : ranks->Meet({"timing"});
  };
  const auto sent = [&] { return ranks == nullptr ? 0 : ranks->bytes_sent(); };
  const int64_t before = sent();
  // The second time, no rank has to wake up.
  MOE_RETURN_IF_ERROR(meet());
  MOE_RETURN_IF_ERROR(meet());
  const Stopwatch stopwatch;
  MOE_RETURN_IF_ERROR(body());
  MOE_RETURN_IF_ERROR(meet());
  RunResult result = {.seconds = stopwatch.Seconds(),
                      .sent_bytes = static_cast<double>(sent() - before)};
  MOE_RETURN_IF_ERROR(
      SumOverRanks(ranks, "the bytes sent", {&result.sent_bytes, 1}));
  return result;
}

Work ForwardWork(const MoELayer& layer, const Load& all) {
  const int64_t experts = layer.config().experts.count;
  std::vector<int64_t> load = all.counts;
  load.resize(experts);
  const int64_t touched = experts - std::ranges::count(load, 0);
  int64_t rows = 0;
  for (const int64_t count : load) rows += count;
  Work work;
  for (const ParameterSpec& spec : layer.Summary().parameters) {
    if (absl::StartsWith(spec.name, "router.")) continue;
    const int64_t parts = spec.per_expert ? experts : 1;
    const int64_t values =
        spec.size() / parts * (spec.per_expert ? rows : all.tokens);
    const int64_t bytes =
        spec.bytes() / parts * (spec.per_expert ? touched : 1);
    work.operations += 2 * static_cast<double>(values);
    work.bytes += static_cast<double>(bytes);
  }
  return work;
}

Work TrainingWork(const MoELayer& layer, const Load& all, bool step) {
  // Backward writes the gradient. A step reads it, and reads and writes three
  // arrays.
  const int64_t bytes = (step ? 8 : 1) * SizeOf(DType::kF32);
  const Work forward = ForwardWork(layer, all);
  return {3 * forward.operations,
          2 * forward.bytes +
              static_cast<double>(bytes * layer.Summary().total_parameters)};
}

int64_t CopiesFor(const MoELayer& layer, int64_t bytes) {
  // A copy of a paged layer would have all its experts in memory.
  for (int64_t i = 0; i < layer.parameters().size(); ++i) {
    if (!layer.parameters()[i].Resident(0)) return 1;
  }
  return std::min(CeilDiv(bytes, layer.Summary().bytes), kMostCopies);
}

absl::StatusOr<std::vector<MoELayer>> WithCopies(MoELayer layer,
                                                 int64_t bytes) {
  const int64_t copies = CopiesFor(layer, bytes);
  std::vector<MoELayer> layers;
  layers.push_back(std::move(layer));
  while (std::ssize(layers) < copies) {
    absl::StatusOr<MoELayer> copy = CopyOf(layers[0]);
    MOE_RETURN_IF_ERROR(Within(kForTiming, copy.status()));
    layers.push_back(*std::move(copy));
  }
  return layers;
}

}  // namespace moe::bench

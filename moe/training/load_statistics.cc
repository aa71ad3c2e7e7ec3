#include "moe/training/load_statistics.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <span>
#include <utility>
#include <vector>

#include "moe/base/status.h"
#include "moe/device/kernels.h"
#include "moe/device/transfer.h"

namespace moe {
namespace {

// As far as both reach. A total of observed sums that is never reset may wrap
// around, and its differences are still right.
void AddWrapping(std::span<const int64_t> from, std::span<int64_t> to) {
  for (size_t i = 0; i < std::min(from.size(), to.size()); ++i)
    to[i] = static_cast<int64_t>(static_cast<uint64_t>(to[i]) + from[i]);
}

}  // namespace

Load::Load(int64_t experts, const Cache& cache)
    : counts(cache.routing().Load(experts)),
      tokens(cache.real_tokens()),
      observed(cache.observed().begin(), cache.observed().end()) {}

std::vector<int64_t> Load::Flat() const {
  std::vector<int64_t> flat = counts;
  flat.push_back(tokens);
  flat.insert(flat.end(), observed.begin(), observed.end());
  return flat;
}

Load Load::FromFlat(int64_t experts, std::span<const int64_t> flat) {
  Load load;
  load.counts.assign(flat.begin(), flat.begin() + experts);
  load.tokens = flat[experts];
  load.observed.assign(flat.begin() + experts + 1, flat.end());
  return load;
}

absl::StatusOr<Load> Load::OfAllRanks(const MoELayer& layer,
                                      const Cache& cache) {
  Load load(layer.routing_choices(), cache);
  if (layer.partition() == nullptr) return load;
  std::vector<int64_t> flat = load.Flat();
  MOE_RETURN_IF_ERROR(layer.partition()->ranks().Sum("the load", flat));
  return FromFlat(layer.routing_choices(), flat);
}

Load& Load::operator+=(const Load& other) {
  AddWrapping(other.counts, counts);
  observed.resize(std::max(observed.size(), other.observed.size()));
  AddWrapping(other.observed, observed);
  tokens += other.tokens;
  return *this;
}

int64_t Load::assignments() const {
  return std::reduce(counts.begin(), counts.end());
}

double Load::Ratio() const {
  const int64_t total = assignments();
  if (total == 0) return 1;
  return static_cast<double>(std::ranges::max(counts)) *
         static_cast<double>(counts.size()) / static_cast<double>(total);
}

std::vector<double> Load::Shares() const {
  const auto total = static_cast<double>(std::max<int64_t>(assignments(), 1));
  std::vector<double> shares(counts.begin(), counts.end());
  for (double& share : shares) share /= total;
  return shares;
}

int64_t Load::IdleExperts() const { return std::ranges::count(counts, 0); }

absl::Status AddLoad(Context& context, const MoELayer& layer,
                     const Cache& cache, std::span<int64_t> counts) {
  const int64_t experts = layer.routing_choices();
  if (std::ssize(counts) <= experts) {
    return Invalid("the load has ", counts.size(), " counts, but must have ",
                   experts, " for the experts and one for the tokens");
  }
  return CatchFailures([&] {
    Context& side = context.On(layer.device());
    const SlotRouting& routing = cache.device_routing();
    if (routing.slots > 0 && layer.partition() == nullptr &&
        Reaches(side, counts.data())) {
      KernelsOf(side)->CountLoad(side, routing.experts, routing.tokens(),
                                 counts.first(experts), &counts[experts]);
      return absl::OkStatus();
    }
    if (side.Capturing()) {
      return absl::FailedPreconditionError(
          "this load is counted on the host, and cannot be captured in a "
          "graph");
    }
    MOE_ASSIGN_OR_RETURN(const Load load, Load::OfAllRanks(layer, cache));
    std::vector<int64_t> sums(counts.size());
    side.stream()->Copy(counts.data(), sums.data(), counts.size_bytes());
    AddWrapping(load.Flat(), sums);
    side.stream()->Copy(sums.data(), counts.data(), counts.size_bytes());
    return absl::OkStatus();
  });
}

LoadStatistics::LoadStatistics(Load window, Load lifetime)
    : window_(std::move(window)), lifetime_(std::move(lifetime)) {}

void LoadStatistics::Record(const Cache& cache) {
  if (cache.real_batch().mode == Mode::kTraining) Add(Load(experts(), cache));
}

void LoadStatistics::Add(const Load& load) {
  window_ += load;
  lifetime_ += load;
  lifetime_.observed.clear();
}

absl::StatusOr<double> LoadStatistics::UpdateRouter(MoELayer& layer) {
  const double ratio = window_.Ratio();
  if (window_.tokens > 0) {
    MOE_RETURN_IF_ERROR(
        layer.UpdateRouter(window_.counts, window_.tokens, window_.observed));
  }
  ResetWindow();
  return ratio;
}

}  // namespace moe

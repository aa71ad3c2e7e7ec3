#include "moe/layer/on_ranks.h"

#include <algorithm>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "moe/base/random.h"
#include "moe/base/status.h"
#include "moe/config/json.h"
#include "moe/device/transfer.h"

namespace moe {
namespace {

std::string Checksum(const Parameter& parameter) {
  const ParameterSpec& spec = parameter.spec();
  std::vector<uint32_t> words(Parameter::kMostRowsAtOnce * spec.row_words());
  uint64_t sum = 0;
  uint64_t place = 0;
  for (int64_t group = 0; group < spec.groups(); ++group) {
    for (int64_t first = 0, count = 0; first < spec.rows(); first += count) {
      count = std::min(Parameter::kMostRowsAtOnce, spec.rows() - first);
      parameter.ReadEncoded({group, first, count}, words.data());
      for (const uint32_t word :
           std::span(words).first(count * spec.row_words()))
        sum += RandomKey().Bits(place++ << 32 | word);
    }
  }
  return absl::StrCat("the checksum ", absl::Hex(sum));
}

absl::Status ForEachCopied(
    const ParameterSet& parameters, Gradients* gradients,
    absl::FunctionRef<absl::Status(const Parameter&)> body) {
  return CatchFailures([&] {
    for (int64_t i = 0; gradients != nullptr && i < parameters.size(); ++i) {
      if (parameters[i].spec().held.empty() &&
          gradients->Tracks(&parameters[i])) {
        MOE_RETURN_IF_ERROR(body(parameters[i]));
      }
    }
    return absl::OkStatus();
  });
}

}  // namespace

absl::StatusOr<std::shared_ptr<const Partition>> AgreeOnPartition(
    const LayerConfig& config, const GroupLimit& groups,
    const Parallelism& parallelism) {
  Ranks& ranks = *parallelism.ranks;
  const Json::Value json = config.ToJson();
  for (const char* key :
       {"d_model", "router", "experts", "shared_experts", "seed"}) {
    MOE_RETURN_IF_ERROR(ranks.CheckSame(absl::StrCat("the config's ", key),
                                        ToJsonText(json[key])));
  }
  MOE_RETURN_IF_ERROR(
      ranks.CheckSame("how to combine",
                      parallelism.combine == Combine::kSums ? "sums" : "rows"));
  std::span<const int64_t> load = parallelism.load;
  MOE_RETURN_IF_ERROR(
      ranks.CheckSame("the load to place by",
                      absl::StrCat("[", absl::StrJoin(load, ", "), "]")));

  const int64_t choices = config.routing_choices();
  if (std::ssize(load) == choices) load = load.first(config.experts.count);
  MOE_ASSIGN_OR_RETURN(
      Placement placement,
      Placement::Create(config.experts.count,
                        groups.count > 1 ? choices / groups.count : 1,
                        ranks.size(), load));
  return std::make_shared<const Partition>(
      Partition{parallelism, std::move(placement), ranks.meetings()});
}

absl::Status CheckDivisible(const ParameterSet& whole,
                            const ParameterSet& part) {
  if (whole.size() != part.size()) {
    return Invalid(
        "to be divided among ranks, a kind of expert must have the "
        "same parameters for any number of experts");
  }
  for (int64_t i = 0; i < part.size(); ++i) {
    const ParameterSpec& spec = part[i].spec();
    std::vector<int64_t> shape = whole[i].spec().shape;
    if (spec.per_expert) shape.front() = std::ssize(spec.held);
    if (spec.shape != shape || (spec.per_expert && shape.size() < 2)) {
      return Invalid(
          "to be divided among ranks, ", spec.name,
          " must be per_expert, and have whole rows for each expert");
    }
  }
  return absl::OkStatus();
}

absl::Status CheckCopiesAgree(const ParameterSet& parameters) {
  const Partition* partition = parameters.partition();
  for (int64_t i = 0; partition != nullptr && i < parameters.size(); ++i) {
    const ParameterSpec& spec = parameters[i].spec();
    if (!spec.held.empty()) continue;
    MOE_RETURN_IF_ERROR(
        partition->ranks().CheckSame(spec.name, Checksum(parameters[i])));
  }
  return absl::OkStatus();
}

absl::Status RunOnRanks(Context& context, const ParameterSet& parameters,
                        Gradients* gradients,
                        absl::FunctionRef<absl::Status()> pass) {
  if (parameters.partition() == nullptr) return pass();
  Ranks& ranks = parameters.partition()->ranks();
  // Ranks that are out of step must learn it before any gradient changes.
  if (gradients != nullptr)
    MOE_RETURN_IF_ERROR(ranks.Meet(
        {"the start of a backward pass", parameters.partition()->id}));
  // Every rank has the sum of the earlier passes, which must count once.
  const auto forget = [&](const Parameter& parameter) {
    Context& here = context.On(parameter.device());
    const std::span<float> values = gradients->Of(parameter, here);
    FillWithZeros(here, {values.data(), 1, std::ssize(values)});
    return absl::OkStatus();
  };
  const auto sum = [&](const Parameter& parameter) {
    Context& here =
        context.On(ranks.takes_device_memory() ? parameter.device() : nullptr);
    const std::span<float> values = gradients->Of(parameter, here);
    here.stream()->Wait();
    return ranks.Sum({parameter.spec().name},
                     {values.data(), std::ssize(values), Numbers::kFloat,
                      here.device() != nullptr});
  };
  absl::Status status;
  if (ranks.rank() > 0) status = ForEachCopied(parameters, gradients, forget);
  status = ranks.Report(status.ok() ? pass() : status);
  // Even after a failure, or the copies of a parameter would drift apart.
  status.Update(ranks.Report(ForEachCopied(parameters, gradients, sum)));
  return status;
}

}  // namespace moe

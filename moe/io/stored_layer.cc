#include "moe/io/stored_layer.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/match.h"
#include "moe/base/status.h"
#include "moe/io/convert.h"
#include "moe/io/safetensors_reader.h"

namespace moe {
namespace {

bool BelongsToRouter(const ParameterSpec& spec) {
  return absl::StartsWith(spec.name, "router.");
}

// A format that was asked for by its name alone keeps the stored scale group.
void KeepScaleGroup(const Format& stored, Format& wanted) {
  if (wanted == Format::FromName(stored.name())) wanted = stored;
}

LayerConfig KeepingScaleGroups(const LayerConfig& stored, LayerConfig changed) {
  KeepScaleGroup(stored.experts.weights, changed.experts.weights);
  if (changed.shared_experts.weights) {
    KeepScaleGroup(
        stored.shared_experts.weights.value_or(stored.experts.weights),
        *changed.shared_experts.weights);
  }
  return changed;
}

absl::Status CopyOrInitialize(Context& context, const StoredParameter* stored,
                              int64_t seed, Parameter& parameter) {
  return stored != nullptr ? stored->CopyTo(context, parameter)
                           : parameter.Initialize(context, RandomKey(seed));
}

bool IsPaged(const ParameterSpec& spec) {
  return spec.per_expert && spec.shape.size() == 3 && !spec.adapter;
}

// An expert that lacks one matrix is likely to lack those that follow it.
std::function<void(int64_t)> ReadAheadFrom(const StoredLayer& layer,
                                           const StoredParameter& first) {
  std::vector<std::function<void(int64_t)>> matrices;
  for (const StoredParameter& parameter : layer.parameters) {
    if (&parameter >= &first && IsPaged(parameter.spec) && parameter.read_ahead)
      matrices.push_back(parameter.read_ahead);
  }
  return [matrices](int64_t group) {
    for (const auto& read_ahead : matrices) read_ahead(group);
  };
}

}  // namespace

absl::Status ReadValues(const ParameterSpec& spec,
                        const StoredParameter::Reader& read, RowRange range,
                        std::span<float> values, Arena& scratch) {
  const Arena::Scope scope(scratch);
  const int64_t cols = spec.cols();
  const int64_t row_words = spec.row_words();
  const auto words = scratch.Allocate<uint32_t>(range.count * row_words);
  MOE_RETURN_IF_ERROR(read(range, words.data(), scratch));
  for (int64_t row = 0; row < range.count; ++row) {
    spec.format.Decode(&words[row * row_words],
                       values.subspan(row * cols, cols));
  }
  return absl::OkStatus();
}

absl::Status StoredParameter::CopyTo(Context& context,
                                     Parameter& parameter) const {
  const Reader read_whole = open();
  const Reader read = [&](RowRange range, uint32_t* words, Arena& arena) {
    while (range.count > 0) {
      const RowRange part = parameter.spec().InWhole(range);
      MOE_RETURN_IF_ERROR(read_whole(part, words, arena));
      words += part.count * spec.row_words();
      range = {range.group, range.first + part.count, range.count - part.count};
    }
    return absl::OkStatus();
  };
  std::vector<Arena> scratch(context.workers());
  if (parameter.spec().format == spec.format) {
    return parameter.WriteEncoded(
        context, [&](RowRange range, uint32_t* words, int worker) {
          const Arena::Scope scope(scratch[worker]);
          return read(range, words, scratch[worker]);
        });
  }
  return parameter.WriteFloats(
      context, [&](RowRange range, float* values, int worker) {
        return ReadValues(spec, read, range,
                          std::span(values, range.count * spec.cols()),
                          scratch[worker]);
      });
}

StoredLayer StoredLayer::Of(const MoELayer& layer) {
  StoredLayer stored{.config = layer.config(), .partition = layer.partition()};
  for (int64_t i = 0; i < layer.parameters().size(); ++i) {
    const Parameter* parameter = &layer.parameters()[i];
    stored.parameters.push_back(
        {parameter->spec(), [parameter] { return parameter->OpenReader(); }});
  }
  return stored;
}

const StoredParameter* StoredLayer::Find(std::string_view name) const {
  for (const StoredParameter& parameter : parameters) {
    if (parameter.spec.name == name) return &parameter;
  }
  return nullptr;
}

absl::Status StoredLayer::CheckFits(const LayerConfig& changed) const {
  MOE_ASSIGN_OR_RETURN(const LayerSummary wanted, MoELayer::Describe(changed));
  for (const ParameterSpec& spec : wanted.parameters) {
    const StoredParameter* stored = Find(spec.name);
    if (stored == nullptr && !BelongsToRouter(spec) && !spec.adapter) {
      return Invalid("the config needs ", spec.name, ", which the model lacks");
    }
    if (stored != nullptr && stored->spec.shape != spec.shape) {
      return Invalid("the config needs ", spec.name, " of shape ",
                     ShapeText(spec.shape), ", but the model's is ",
                     ShapeText(stored->spec.shape));
    }
  }
  for (const StoredParameter& stored : parameters) {
    if (!BelongsToRouter(stored.spec) &&
        std::ranges::count(wanted.parameters, stored.spec.name,
                           &ParameterSpec::name) == 0) {
      return Invalid("the model has ", stored.spec.name,
                     ", which the config does not use");
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<MoELayer> StoredLayer::Load(
    const LayerConfig& changed, const Parallelism& parallelism) const {
  Context context(changed.backend.threads);
  return Load(context, changed, parallelism);
}

absl::StatusOr<MoELayer> StoredLayer::Load(
    Context& context, const LayerConfig& changed,
    const Parallelism& parallelism) const {
  MOE_RETURN_IF_ERROR(parallelism.Report(CheckFits(changed)));
  return MoELayer::Create(
      context, KeepingScaleGroups(config, changed),
      [&](Context& host, Parameter& parameter) {
        return CopyOrInitialize(host, Find(parameter.spec().name), changed.seed,
                                parameter);
      },
      parallelism);
}

absl::StatusOr<MoELayer> StoredLayer::Page(
    const LayerConfig& changed,
    const std::shared_ptr<ExpertCache>& cache) const {
  Context context(changed.backend.threads);
  return Page(context, changed, cache);
}

absl::StatusOr<MoELayer> StoredLayer::Page(
    Context& context, const LayerConfig& changed,
    const std::shared_ptr<ExpertCache>& cache) const {
  MOE_RETURN_IF_ERROR(CheckFits(changed));
  MOE_ASSIGN_OR_RETURN(MoELayer layer, MoELayer::CreateEmpty(KeepingScaleGroups(
                                           config, changed)));
  for (int64_t i = 0; i < layer.parameters().size(); ++i) {
    Parameter& parameter = layer.parameters()[i];
    const ParameterSpec& spec = parameter.spec();
    const StoredParameter* stored = Find(spec.name);
    if (stored == nullptr || !IsPaged(spec)) {
      MOE_RETURN_IF_ERROR(
          CopyOrInitialize(context, stored, changed.seed, parameter));
      continue;
    }
    MOE_ASSIGN_OR_RETURN(const StoredParameter rows,
                         Convert(*stored, spec.format));
    MOE_RETURN_IF_ERROR(
        parameter.Page({cache, rows.open, ReadAheadFrom(*this, *stored)}));
  }
  return layer;
}

absl::Status StoredModel::CheckIndex(int64_t index) const {
  const std::vector<int64_t> layers = Layers();
  if (std::ranges::binary_search(layers, index)) return absl::OkStatus();
  return absl::NotFoundError(
      absl::StrCat("layer ", index, " is not an MoE layer; the MoE layers are ",
                   RangesText(layers)));
}

absl::StatusOr<StoredLayer> StoredModel::Layer(int64_t index) const {
  MOE_RETURN_IF_ERROR(CheckIndex(index));
  return CatchFailures([&] { return Describe(index); });
}

std::string RangesText(std::span<const int64_t> numbers) {
  std::string text;
  for (size_t first = 0; first < numbers.size();) {
    size_t last = first;
    while (last + 1 < numbers.size() &&
           numbers[last + 1] == numbers[last] + 1) {
      ++last;
    }
    absl::StrAppend(&text, first == 0 ? "" : ", ", numbers[first]);
    if (last > first) absl::StrAppend(&text, "-", numbers[last]);
    first = last + 1;
  }
  return text;
}

}  // namespace moe

#include "moe/parameters/gradients.h"

#include <algorithm>
#include <cstdint>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"

namespace moe {

Gradients::Gradients(const ParameterSet& parameters) {
  for (int64_t i = 0; i < parameters.size(); ++i) {
    if (parameters[i].spec().trainable) Track(parameters[i]);
  }
}

void Gradients::Track(const Parameter& parameter, float* memory) {
  std::erase_if(entries_, [&](const Entry& entry) {
    return entry.parameter == &parameter;
  });
  entries_.push_back(
      {&parameter,
       std::make_unique<Mirror>(parameter.spec().size() * SizeOf(DType::kF32),
                                parameter.device(), memory)});
}

bool Gradients::Tracks(const Parameter* parameter) const {
  return std::ranges::find(entries_, parameter, &Entry::parameter) !=
         entries_.end();
}

void Gradients::Zero() {
  for (Entry& entry : entries_) entry.zero = true;
}

std::span<float> Gradients::Of(const Parameter& parameter) {
  if (!Tracks(&parameter)) return {};
  const Sink sink = Open(parameter);
  const std::span<float> values(sink.values, parameter.spec().size());
  if (sink.overwrite) std::ranges::fill(values, 0.0F);
  return values;
}

std::span<float> Gradients::Of(const Parameter& parameter,
                               const Context& context) {
  if (context.device() == nullptr || !Tracks(&parameter)) return Of(parameter);
  const Sink sink = Open(parameter, Side::kDevice);
  const int64_t size = parameter.spec().size();
  if (sink.overwrite) context.stream()->FillWithZeros({sink.values, 1, size});
  return {sink.values, static_cast<size_t>(size)};
}

Gradients::Sink Gradients::Open(const Parameter& parameter, Side side) {
  Entry& entry = *std::ranges::find(entries_, &parameter, &Entry::parameter);
  void* values = entry.values->On(
      side, entry.zero ? Mirror::Use::kOverwrite : Mirror::Use::kUpdate);
  return {static_cast<float*>(values), std::exchange(entry.zero, false)};
}

absl::Status Gradients::CheckCapturable() const {
  for (const Entry& entry : entries_) {
    if (entry.values->Borrows(Side::kDevice)) continue;
    return absl::FailedPreconditionError(
        absl::StrCat("to capture a backward pass in a graph, give "
                     "Gradients::Track device memory for ",
                     entry.parameter->spec().name));
  }
  return absl::OkStatus();
}

void Gradients::Settle() {
  for (Entry& entry : entries_) {
    if (!entry.zero) entry.values->Settle();
  }
}

}  // namespace moe

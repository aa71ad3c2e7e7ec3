#include "moe/parameters/gradients.h"

#include <algorithm>
#include <cstdint>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "moe/base/status.h"

namespace moe {

Gradients::Gradients(const ParameterSet& parameters) {
  for (int64_t i = 0; i < parameters.size(); ++i) {
    const ParameterSpec& spec = parameters[i].spec();
    if (spec.trainable && !spec.frozen) Track(parameters[i]);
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

absl::Status Gradients::TrackRounded(const Parameter& parameter,
                                     BFloat16* memory) {
  return CatchFailures([&] {
    if (!CanRound(parameter) || !parameter.device()->Holds(memory)) {
      return Invalid("the gradient of ", parameter.spec().name,
                     " must be f32: bf16 is for the routed experts' matrices, "
                     "in the memory of their device");
    }
    Track(parameter);
    entries_.back().rounded = memory;
    return absl::OkStatus();
  });
}

Gradients::Entry& Gradients::EntryOf(const Parameter& parameter) {
  return *std::ranges::find(entries_, &parameter, &Entry::parameter);
}

bool Gradients::Tracks(const Parameter* parameter) const {
  return std::ranges::find(entries_, parameter, &Entry::parameter) !=
         entries_.end();
}

void Gradients::Zero() {
  for (Entry& entry : entries_) entry.zero = true;
}

std::span<float> Gradients::Of(const Parameter& parameter) {
  if (!Tracks(&parameter) || EntryOf(parameter).rounded != nullptr) return {};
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
  if (sink.rounded != nullptr) {
    if (sink.overwrite)
      context.stream()->FillWithZeros({sink.rounded, 1, size});
    return {};
  }
  if (sink.overwrite) context.stream()->FillWithZeros({sink.values, 1, size});
  return {sink.values, static_cast<size_t>(size)};
}

Gradients::Sink Gradients::Open(const Parameter& parameter, Side side) {
  Entry& entry = EntryOf(parameter);
  if (entry.rounded != nullptr)
    return {nullptr, std::exchange(entry.zero, false), entry.rounded};
  void* values = entry.values->On(
      side, entry.zero ? Mirror::Use::kOverwrite : Mirror::Use::kUpdate);
  return {static_cast<float*>(values), std::exchange(entry.zero, false)};
}

absl::Status Gradients::CheckCapturable() const {
  for (const Entry& entry : entries_) {
    if (entry.rounded != nullptr || entry.values->Borrows(Side::kDevice))
      continue;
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

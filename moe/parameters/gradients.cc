#include "moe/parameters/gradients.h"

#include <algorithm>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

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
  entries_.push_back({&parameter, memory});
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

Gradients::Sink Gradients::Open(const Parameter& parameter) {
  Entry& entry = *std::ranges::find(entries_, &parameter, &Entry::parameter);
  if (entry.values == nullptr) {
    entry.owned = Buffer(parameter.spec().size() * SizeOf(DType::kF32));
    entry.values = entry.owned.As<float>();
  }
  return {entry.values, std::exchange(entry.zero, false)};
}

}  // namespace moe

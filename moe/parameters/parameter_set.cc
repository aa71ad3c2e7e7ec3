#include "moe/parameters/parameter_set.h"

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "moe/base/names.h"
#include "moe/base/status.h"

namespace moe {

void ParameterSet::MarkHeld(std::span<const int32_t> experts) {
  for (const auto& parameter : parameters_) {
    ParameterSpec& spec = parameter->spec_;
    if (spec.per_expert) spec.held.assign(experts.begin(), experts.end());
  }
}

Parameter* ParameterSet::Add(std::unique_ptr<Parameter> parameter) {
  const ParameterSpec& spec = parameter->spec();
  for (int64_t i = 0; base_ != nullptr && i < base_->size(); ++i) {
    const ParameterSpec& other = (*base_)[i].spec();
    if (other.name == spec.name && other.shape == spec.shape &&
        other.format == spec.format && !spec.adapter)
      return parameters_.emplace_back(base_->parameters_[i]).get();
  }
  return parameters_.emplace_back(std::move(parameter)).get();
}

HostParameter* ParameterSet::AddHost(ParameterSpec spec) {
  return static_cast<HostParameter*>(
      Add(std::make_unique<HostParameter>(std::move(spec))));
}

void ParameterSet::PlaceOn(Device* device) {
  for (const auto& parameter : parameters_) parameter->device_ = device;
}

absl::StatusOr<int64_t> ParameterSet::IndexOf(std::string_view name) const {
  for (int64_t i = 0; i < size(); ++i) {
    if (parameters_[i]->spec().name == name) return i;
  }
  std::vector<std::string> names;
  names.reserve(parameters_.size());
  for (const auto& parameter : parameters_)
    names.push_back(parameter->spec().name);
  return absl::NotFoundError(UnknownName("parameter", name, names));
}

absl::StatusOr<Parameter*> ParameterSet::Find(std::string_view name) {
  MOE_ASSIGN_OR_RETURN(const int64_t index, IndexOf(name));
  return &(*this)[index];
}

absl::StatusOr<const Parameter*> ParameterSet::Find(
    std::string_view name) const {
  MOE_ASSIGN_OR_RETURN(const int64_t index, IndexOf(name));
  return &(*this)[index];
}

std::vector<std::string> ParameterSet::TrainableNames() const {
  std::vector<std::string> names;
  for (const auto& parameter : parameters_) {
    if (parameter->spec().trainable) names.push_back(parameter->spec().name);
  }
  return names;
}

std::vector<ParameterSpec> ParameterSet::Specs() const {
  std::vector<ParameterSpec> specs;
  specs.reserve(parameters_.size());
  for (const auto& parameter : parameters_) specs.push_back(parameter->spec());
  return specs;
}

int64_t ParameterSet::Version() const {
  int64_t version = 0;
  for (const auto& parameter : parameters_) {
    if (parameter->spec().trainable) version += parameter->version();
  }
  return version;
}

}  // namespace moe

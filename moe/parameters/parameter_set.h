// The parameters and buffers of a layer, in a fixed order, by name.

#ifndef MOE_PARAMETERS_PARAMETER_SET_H_
#define MOE_PARAMETERS_PARAMETER_SET_H_

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "moe/parallel/partition.h"
#include "moe/parameters/host_parameter.h"
#include "moe/parameters/parameter.h"

namespace moe {

class ParameterSet {
 public:
  ParameterSet() = default;
  // For one rank's part of a layer.
  explicit ParameterSet(std::shared_ptr<const Partition> partition)
      : partition_(std::move(partition)) {}

  // Null unless the experts are divided among ranks.
  const Partition* partition() const { return partition_.get(); }
  // Records which experts the per-expert parameters hold.
  void MarkHeld(std::span<const int32_t> experts);

  // Until the next call, Add returns the parameter of that name in `base`, if
  // it has one of the same shape and format, and not an adapter's. Both sets
  // then own it.
  void ShareWith(const ParameterSet* base) { base_ = base; }

  // Addresses stay valid for the life of the set, also when it moves.
  Parameter* Add(std::unique_ptr<Parameter> parameter);
  HostParameter* AddHost(ParameterSpec spec);

  // Says which device will compute with them all. Before the first write.
  void PlaceOn(Device* device);

  int64_t size() const { return std::ssize(parameters_); }
  Parameter& operator[](int64_t index) { return *parameters_[index]; }
  const Parameter& operator[](int64_t index) const {
    return *parameters_[index];
  }

  // An unknown name lists the valid ones.
  absl::StatusOr<Parameter*> Find(std::string_view name);
  absl::StatusOr<const Parameter*> Find(std::string_view name) const;

  std::vector<ParameterSpec> Specs() const;
  std::vector<std::string> TrainableNames() const;

  // Changes whenever a trainable parameter is written.
  int64_t Version() const;

 private:
  absl::StatusOr<int64_t> IndexOf(std::string_view name) const;

  std::shared_ptr<const Partition> partition_;
  std::vector<std::shared_ptr<Parameter>> parameters_;
  const ParameterSet* base_ = nullptr;
};

}  // namespace moe

#endif  // MOE_PARAMETERS_PARAMETER_SET_H_

// Which rank holds each routed expert. The same arguments give the same
// placement everywhere.

#ifndef MOE_PARALLEL_PLACEMENT_H_
#define MOE_PARALLEL_PLACEMENT_H_

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/statusor.h"

namespace moe {

class Placement {
 public:
  // Runs of `group_size` experts are node groups. Each sits whole on a rank or,
  // if there are more ranks than groups, on a run of neighbouring ranks.
  //
  // With no `load`, ranks take experts in order. Otherwise it has a count for
  // each expert, and the busiest rank gets as little as a search can find. No
  // rank then holds more experts than the fullest would in order.
  static absl::StatusOr<Placement> Create(int64_t experts, int64_t group_size,
                                          int ranks,
                                          std::span<const int64_t> load = {});

  int64_t experts() const { return std::ssize(owners_); }
  int OwnerOf(int64_t expert) const { return owners_[expert]; }
  // Rising, and never empty.
  std::span<const int32_t> ExpertsOf(int rank) const { return held_[rank]; }

  // The busiest rank's load over the mean: 1 is even, as is no load at all.
  double Imbalance(std::span<const int64_t> load) const;

 private:
  Placement() = default;

  std::vector<int32_t> owners_;
  std::vector<std::vector<int32_t>> held_;
};

}  // namespace moe

#endif  // MOE_PARALLEL_PLACEMENT_H_

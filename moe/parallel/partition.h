// Expert parallelism: each rank holds some of the routed experts, a copy of the
// rest of the layer, and tokens of its own. docs/parallel.md is the manual.

#ifndef MOE_PARALLEL_PARTITION_H_
#define MOE_PARALLEL_PARTITION_H_

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "moe/parallel/placement.h"
#include "moe/parallel/ranks.h"

namespace moe {

// What comes back to a token from a rank that it went to.
enum class Combine : uint8_t {
  // One row, the sum of its experts there. Rounding depends on the placement.
  kSums,
  // A row for each expert, to be summed in the order that one process takes.
  kRows,
};

// How to divide a layer. All ranks must ask for the same.
struct Parallelism {
  // Ranks::Report, if there are ranks.
  absl::Status Report(const absl::Status& status) const {
    return ranks == nullptr ? status : ranks->Report(status);
  }

  std::shared_ptr<Ranks> ranks;  // Null for a whole layer in one process.
  // Measured tokens for each of the router's choices, to place the experts by.
  std::vector<int64_t> load;
  Combine combine = Combine::kSums;
};

// How a layer was divided.
struct Partition {
  Ranks& ranks() const { return *parallelism.ranks; }
  std::span<const int32_t> held() const {
    return placement.ExpertsOf(ranks().rank());
  }

  Parallelism parallelism;
  Placement placement;
  int64_t id;  // Tells the layers of a job apart.
};

// Null for null.
inline Ranks* RanksOf(const Partition* partition) {
  return partition == nullptr ? nullptr : &partition->ranks();
}

}  // namespace moe

#endif  // MOE_PARALLEL_PARTITION_H_

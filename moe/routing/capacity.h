// A limit on the tokens that one expert takes from a batch or from each of its
// sequences, applied after any router. The assignments that remain keep their
// weights.

#ifndef MOE_ROUTING_CAPACITY_H_
#define MOE_ROUTING_CAPACITY_H_

#include <cstdint>
#include <span>

#include "moe/base/arena.h"
#include "moe/config/options.h"
#include "moe/routing/routing.h"

namespace moe {

class Capacity {
 public:
  struct Result {
    Routing routing;
    // For each of the routing's assignments, its index among the choices.
    std::span<const int64_t> origins;
  };

  // Reads `capacity`, `capacity_factor`, `capacity_scope` and `drop_policy`.
  explicit Capacity(Options& options);

  bool limits() const { return fixed_ > 0 || factor_ > 0; }

  // Only if limits(). The result's memory comes from `keep`, which may be
  // `scratch`. `sequence_offsets` is as in a Batch.
  Result Apply(const Routing& choices,
               std::span<const int64_t> sequence_offsets, int64_t experts,
               int64_t top_k, Arena& keep, Arena& scratch) const;

 private:
  enum class Policy : uint8_t { kLowestWeight, kLatest };

  int64_t Seats(int64_t tokens, int64_t experts, int64_t top_k) const;

  int64_t fixed_;
  float factor_;
  bool per_sequence_;
  Policy policy_;
};

}  // namespace moe

#endif  // MOE_ROUTING_CAPACITY_H_

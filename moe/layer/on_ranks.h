// What a layer whose experts are divided among ranks does when it is
// created, and around its passes. All ranks call these together.

#ifndef MOE_LAYER_ON_RANKS_H_
#define MOE_LAYER_ON_RANKS_H_

#include <memory>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "moe/base/context.h"
#include "moe/config/config.h"
#include "moe/parallel/partition.h"
#include "moe/parameters/gradients.h"
#include "moe/parameters/parameter_set.h"
#include "moe/routing/gating.h"

namespace moe {

// Fails unless all ranks have this config, but for its backend.
absl::StatusOr<std::shared_ptr<const Partition>> AgreeOnPartition(
    const LayerConfig& config, const GroupLimit& groups,
    const Parallelism& parallelism);

// Refuses a kind of expert whose parameters cannot be told apart by expert.
absl::Status CheckDivisible(const ParameterSet& whole,
                            const ParameterSet& part);

// Fails if a parameter that every rank has does not have the same values on
// all.
absl::Status CheckCopiesAgree(const ParameterSet& parameters);

// Runs `pass`. On ranks, also tells the others of its failure, and sums what it
// adds to the `gradients` (if any) of the parameters that every rank has.
absl::Status RunOnRanks(Context& context, const ParameterSet& parameters,
                        Gradients* gradients,
                        absl::FunctionRef<absl::Status()> pass);

}  // namespace moe

#endif  // MOE_LAYER_ON_RANKS_H_

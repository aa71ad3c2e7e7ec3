// Where the tests of this folder get their ranks: from threads or from MPI, as
// the binary is linked.

#ifndef TESTS_PARALLEL_JOB_H_
#define TESTS_PARALLEL_JOB_H_

#include <memory>

#include "absl/functional/function_ref.h"

#include "moe/parallel/ranks.h"

namespace moe {

inline constexpr int kMostRanks = 4;

// Runs `body` on each of `count` ranks, and returns when all are done.
void OnRanks(int count,
             absl::FunctionRef<void(const std::shared_ptr<Ranks>&)> body);

}  // namespace moe

#endif  // TESTS_PARALLEL_JOB_H_

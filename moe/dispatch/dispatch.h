// Dispatch and combine, as an Expert around a rank's own experts.

#ifndef MOE_DISPATCH_DISPATCH_H_
#define MOE_DISPATCH_DISPATCH_H_

#include <memory>

#include "moe/parallel/partition.h"
#include "moe/plugin/expert.h"

namespace moe {

// The result takes plans of all the experts, for this rank's tokens. Every rank
// must call it, in both passes, even with no token. `inner` has the experts
// that the rank holds.
std::unique_ptr<Expert> WithDispatch(std::unique_ptr<Expert> inner,
                                     const Partition& partition);

}  // namespace moe

#endif  // MOE_DISPATCH_DISPATCH_H_

// Moves rows and plans between ranks, and between the host and a device. Rows
// are on the context's side; lists of indices are in main memory.

#ifndef MOE_DISPATCH_EXCHANGE_H_
#define MOE_DISPATCH_EXCHANGE_H_

#include <cstdint>
#include <span>

#include "absl/status/statusor.h"
#include "moe/base/context.h"
#include "moe/dispatch/dispatch_plan.h"
#include "moe/parallel/ranks.h"
#include "moe/routing/plan.h"

namespace moe {

// With no gaps between the rows, as a parcel needs them.
Tensor NewRows(Arena& arena, DType type, int64_t rows, int64_t cols);

// NewRows, of which row i is row `picks[i]` of `from`.
Tensor PickRows(Context& context, ConstTensor from,
                std::span<const int32_t> picks, Arena& arena);

// The groups, tokens and weights of a plan, in the scratch memory of the other
// side. With the host's context both return `plan`.
Plan DownloadPlan(Context& context, const Plan& plan);
Plan UploadPlan(Context& context, const Plan& plan, int64_t token_count);

// `rows` have no gaps. Returns those that arrive, as NewRows.
absl::StatusOr<Tensor> ExchangeRows(Context& context, Ranks& ranks,
                                    Purpose purpose, const SplitSizes& splits,
                                    ConstTensor rows, Arena& arena);

}  // namespace moe

#endif  // MOE_DISPATCH_EXCHANGE_H_

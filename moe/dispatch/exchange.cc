#include "moe/dispatch/exchange.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <span>

#include "moe/base/status.h"
#include "moe/device/rows.h"
#include "moe/device/transfer.h"

namespace moe {
namespace {

int64_t BytesOf(ConstTensor rows) {
  return rows.rows * rows.cols * SizeOf(rows.type);
}

}  // namespace

Tensor NewRows(Arena& arena, DType type, int64_t rows, int64_t cols) {
  return {arena.Allocate<std::byte>(rows * cols * SizeOf(type)).data(), type,
          rows, cols, cols};
}

Tensor PickRows(Context& context, ConstTensor from,
                std::span<const int32_t> picks, Arena& arena) {
  const Tensor to = NewRows(arena, from.type, std::ssize(picks), from.cols);
  if (picks.empty()) return to;
  const int64_t offsets[] = {0, to.rows};
  GatherRows(context, Upload(context, Plan{offsets, picks}, context.scratch()),
             from, to);
  return to;
}

Plan DownloadPlan(Context& context, const Plan& plan) {
  if (plan.in_main_memory()) return plan;
  Arena& arena = context.host().scratch();
  Plan copy = Plan::Dense(plan.rows(), arena);
  if (!plan.offsets.empty())
    copy.offsets = Download(context, plan.offsets, arena);
  if (!plan.tokens.empty()) copy.tokens = Download(context, plan.tokens, arena);
  copy.weights = Download(context, plan.weights, arena);
  return copy;
}

Plan UploadPlan(Context& context, const Plan& plan, int64_t token_count) {
  if (Reaches(context, plan.offsets.data())) return plan;
  // A device sums by token, so it also needs the rows of each.
  Arena& host = context.host().scratch();
  const auto starts = host.Allocate<int64_t>(token_count + 2);
  std::ranges::fill(starts, 0);
  for (const int32_t token : plan.tokens) ++starts[token + 2];
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  const auto rows = host.Allocate<int64_t>(plan.rows());
  for (int64_t row = 0; row < plan.rows(); ++row)
    rows[starts[plan.tokens[row] + 1]++] = row;

  Plan indexed = plan;
  indexed.row_of_assignment = rows;
  indexed.assignment_offsets = starts.first(token_count + 1);
  return Upload(context, indexed, context.scratch());
}

absl::StatusOr<Tensor> ExchangeRows(Context& context, Ranks& ranks,
                                    Purpose purpose, const SplitSizes& splits,
                                    ConstTensor rows, Arena& arena) {
  const Tensor arrived =
      NewRows(arena, rows.type, splits.total_received(), rows.cols);
  const bool on_device = context.device() != nullptr;
  if (on_device && !ranks.takes_device_memory()) {
    Arena& host = context.host().scratch();
    const Arena::Scope scope(host);
    const Tensor staged = NewRows(host, rows.type, rows.rows, rows.cols);
    context.stream()->Copy(rows.data, staged.data, BytesOf(rows));
    MOE_ASSIGN_OR_RETURN(
        const Tensor received,
        ExchangeRows(context.host(), ranks, purpose, splits, staged, host));
    context.stream()->Copy(received.data, arrived.data, BytesOf(arrived));
    return arrived;
  }
  context.stream()->Wait();
  MOE_RETURN_IF_ERROR(ranks.Exchange(
      purpose, {rows.data, splits.sent, arrived.data, splits.received,
                rows.cols * SizeOf(rows.type), on_device}));
  return arrived;
}

}  // namespace moe

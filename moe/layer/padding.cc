#include "moe/layer/padding.h"

#include <algorithm>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>

#include "moe/device/kernels.h"
#include "moe/device/transfer.h"

namespace moe {
namespace {

bool Overlap(ConstTensor a, ConstTensor b) {
  const std::less<const void*> before;
  return before(a.data, b.At(b.rows)) && before(b.data, a.At(a.rows));
}

}  // namespace

Padding::Padding(int64_t tokens, std::span<const uint8_t> mask, Arena& arena)
    : tokens_(tokens) {
  if (std::ranges::count(mask, 0) == 0) return;
  const std::span<int64_t> real_before = arena.Allocate<int64_t>(tokens + 1);
  real_before[0] = 0;
  for (int64_t t = 0; t < tokens; ++t)
    real_before[t + 1] = real_before[t] + (mask[t] != 0 ? 1 : 0);
  real_before_ = real_before;
}

ConstTensor Padding::CopyRealRows(Context& context, ConstTensor all,
                                  Arena& arena) const {
  const Tensor real = arena.AllocateTensor(all.type, real_tokens(), all.cols);
  if (!any()) {
    CopyTensor(context, all, real);
    return real;
  }
  const Arena::Scope scope(context.scratch());
  KernelsOf(context)->CopyRows(context, Upload(context, all),
                               RealTokensOn(context), real);
  return real;
}

ConstTensor Padding::RealRows(Context& context, ConstTensor all,
                              Arena& arena) const {
  return any() || !Reaches(context, all.data)
             ? CopyRealRows(context, all, arena)
             : all;
}

Batch Padding::RealBatch(const Batch& batch, Arena& arena) const {
  Batch real = batch;
  real.x = {};
  real.mask = {};
  const std::span<int32_t> ids =
      arena.Allocate<int32_t>(batch.token_ids.empty() ? 0 : real_tokens());
  for (int64_t t = 0; t < std::ssize(batch.token_ids); ++t) {
    if (IsReal(t)) ids[RealBefore(t)] = batch.token_ids[t];
  }
  real.token_ids = ids;
  const std::span<int64_t> starts =
      arena.Allocate<int64_t>(std::ssize(batch.sequence_offsets));
  std::ranges::transform(batch.sequence_offsets, starts.begin(),
                         [&](int64_t t) { return RealBefore(t); });
  real.sequence_offsets = starts;
  real.router_state = CopyOf(batch.router_state, arena);
  real.next_router_state = {};
  real.resident = CopyOf(batch.resident, arena);
  if (batch.replay != nullptr) {
    real.replay = std::construct_at(arena.Allocate<Routing>(1).data(),
                                    RealRouting(*batch.replay, arena));
  }
  return real;
}

Routing Padding::RealRouting(const Routing& all, Arena& arena) const {
  const std::span<int64_t> offsets = arena.Allocate<int64_t>(real_tokens() + 1);
  const std::span<int32_t> experts = arena.Allocate<int32_t>(all.assignments());
  offsets[0] = 0;
  for (int64_t t = 0; t < tokens_; ++t) {
    if (!IsReal(t)) continue;
    const int64_t start = offsets[RealBefore(t)];
    std::ranges::copy(all.ExpertsOf(t), experts.begin() + start);
    offsets[RealBefore(t) + 1] = start + std::ssize(all.ExpertsOf(t));
  }
  return {offsets, experts.first(offsets.back())};
}

Routing Padding::WithPadding(const Routing& real, Arena& arena) const {
  if (!any()) return real;
  const std::span<int64_t> offsets = arena.Allocate<int64_t>(tokens_ + 1);
  for (int64_t t = 0; t <= tokens_; ++t)
    offsets[t] = real.offsets[real_before_[t]];
  return {offsets, real.experts, real.weights};
}

Tensor Padding::NewAccumulator(Context& context, Tensor result,
                               ConstTensor input, DType narrowest) const {
  if (!result.present()) return {};
  const Tensor sum = any() || SizeOf(result.type) < SizeOf(narrowest) ||
                             Overlap(result, input) ||
                             !Reaches(context, result.data)
                         ? context.scratch().AllocateTensor(
                               DType::kF32, real_tokens(), result.cols)
                         : result;
  return FillWithZeros(context, sum);
}

void Padding::StoreAccumulator(Context& context, ConstTensor sum,
                               Tensor result) const {
  if (!result.present() || sum.data == result.data) return;
  if (!any()) return CopyTensor(context, sum, result);
  const bool direct = Reaches(context, result.data);
  const Tensor all = direct ? result
                            : context.scratch().AllocateTensor(
                                  result.type, tokens_, result.cols);
  KernelsOf(context)->CopyRows(context, sum, RealRowsOn(context), all);
  if (!direct) CopyTensor(context, all, result);
}

std::span<const int64_t> Padding::RealTokensOn(Context& context) const {
  const auto picks = context.host().scratch().Allocate<int64_t>(real_tokens());
  for (int64_t t = 0; t < tokens_; ++t) {
    if (IsReal(t)) picks[RealBefore(t)] = t;
  }
  return Upload<int64_t>(context, picks, context.scratch());
}

std::span<const int64_t> Padding::RealRowsOn(Context& context) const {
  const auto picks = context.host().scratch().Allocate<int64_t>(tokens_);
  for (int64_t t = 0; t < tokens_; ++t)
    picks[t] = IsReal(t) ? RealBefore(t) : -1;
  return Upload<int64_t>(context, picks, context.scratch());
}

}  // namespace moe

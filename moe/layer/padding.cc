#include "moe/layer/padding.h"

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>
#include <span>

#include "moe/simd/rows.h"

namespace moe {
namespace {

bool Overlap(ConstTensor a, ConstTensor b) {
  const std::less<const void*> before;
  return before(a.data, b.At(b.rows)) && before(b.data, a.At(a.rows));
}

void ZeroRow(Tensor tensor, int64_t row) {
  std::memset(tensor.At(row), 0, tensor.cols * SizeOf(tensor.type));
}

}  // namespace

void FillWithZeros(const Context& context, Tensor tensor) {
  context.ForRanges(tensor.rows, tensor.cols,
                    [&](int64_t begin, int64_t end, int /*worker*/) {
                      for (int64_t row = begin; row < end; ++row)
                        ZeroRow(tensor, row);
                    });
}

Padding::Padding(int64_t tokens, std::span<const uint8_t> mask, Arena& arena)
    : tokens_(tokens) {
  if (std::ranges::count(mask, 0) == 0) return;
  const std::span<int64_t> real_before = arena.Allocate<int64_t>(tokens + 1);
  real_before[0] = 0;
  for (int64_t t = 0; t < tokens; ++t)
    real_before[t + 1] = real_before[t] + (mask[t] != 0 ? 1 : 0);
  real_before_ = real_before;
}

ConstTensor Padding::CopyRealRows(const Context& context, ConstTensor all,
                                  Arena& arena) const {
  const Tensor real = arena.AllocateTensor(all.type, real_tokens(), all.cols);
  context.ForRanges(tokens_, all.cols,
                    [&](int64_t begin, int64_t end, int /*worker*/) {
                      for (int64_t t = begin; t < end; ++t) {
                        if (IsReal(t))
                          ConvertRow(all.type, all.At(t), all.type,
                                     real.At(RealBefore(t)), all.cols);
                      }
                    });
  return real;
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

Tensor Padding::BeginSum(Context& context, Tensor result,
                         ConstTensor input) const {
  if (!result.present()) return {};
  const Tensor sum =
      any() || result.type != DType::kF32 || Overlap(result, input)
          ? context.scratch().AllocateTensor(DType::kF32, real_tokens(),
                                             result.cols)
          : result;
  FillWithZeros(context, sum);
  return sum;
}

void Padding::FinishSum(const Context& context, ConstTensor sum,
                        Tensor result) const {
  if (!result.present() || sum.data == result.data) return;
  context.ForRanges(tokens_, result.cols,
                    [&](int64_t begin, int64_t end, int /*worker*/) {
                      for (int64_t t = begin; t < end; ++t) {
                        if (IsReal(t)) {
                          ConvertRow(DType::kF32, sum.At(RealBefore(t)),
                                     result.type, result.At(t), result.cols);
                        } else {
                          ZeroRow(result, t);
                        }
                      }
                    });
}

}  // namespace moe

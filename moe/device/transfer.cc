#include "moe/device/transfer.h"

#include <cstdint>
#include <cstring>

#include "moe/device/kernels.h"
#include "moe/simd/rows.h"

namespace moe {
namespace {

Tensor AllocateLike(ConstTensor tensor, Arena& arena) {
  return arena.AllocateTensor(tensor.type, tensor.rows, tensor.cols);
}

}  // namespace

bool Reaches(const Context& context, const void* address) {
  return context.device() == nullptr || context.DeviceHolds(address);
}

ConstTensor Upload(Context& context, ConstTensor tensor) {
  if (tensor.rows == 0 || Reaches(context, tensor.data)) return tensor;
  const Tensor copy = AllocateLike(tensor, context.scratch());
  context.stream()->Copy(tensor, copy);
  return copy;
}

ConstTensor Download(Context& context, ConstTensor tensor, Arena& arena) {
  if (tensor.rows == 0 || !context.DeviceHolds(tensor.data)) return tensor;
  const Tensor copy = AllocateLike(tensor, arena);
  context.stream()->Copy(tensor, copy);
  return copy;
}

Plan PlanOn(Context& context, const Routing& routing, int64_t expert_count,
            Arena& keep) {
  if (context.device() == nullptr) {
    return Plan::FromRouting(routing, expert_count, keep);
  }
  Arena& staging = context.host().scratch();
  const Arena::Scope scope(staging);
  Plan plan = Plan::FromRouting(routing, expert_count, staging);
  plan.assignment_offsets = routing.offsets;
  return Upload(context, plan, keep);
}

Plan Upload(Context& context, const Plan& plan, Arena& keep) {
  return {.offsets = Upload(context, plan.offsets, keep),
          .tokens = Upload(context, plan.tokens, keep),
          .weights = Upload(context, plan.weights, keep),
          .row_of_assignment = Upload(context, plan.row_of_assignment, keep),
          .device_rows = plan.rows(),
          .assignment_offsets = Upload(context, plan.assignment_offsets, keep)};
}

void CopyTensor(Context& context, ConstTensor from, Tensor to) {
  if (to.rows == 0) return;
  if (context.device() == nullptr) {
    context.ForRanges(to.rows, to.cols, [&](int64_t begin, int64_t end, int) {
      for (int64_t row = begin; row < end; ++row) {
        ConvertRow(from.type, from.At(row), to.type, to.At(row), to.cols);
      }
    });
    return;
  }
  const Arena::Scope scope(context.scratch());
  const bool direct = Reaches(context, to.data);
  if (from.type == to.type && direct != Reaches(context, from.data)) {
    return context.stream()->Copy(from, to);
  }
  const Tensor converted = direct ? to : AllocateLike(to, context.scratch());
  KernelsOf(context)->CopyRows(context, Upload(context, from), {}, converted);
  if (!direct) context.stream()->Copy(converted, to);
}

Tensor FillWithZeros(const Context& context, Tensor tensor) {
  if (context.device() != nullptr) {
    context.stream()->FillWithZeros(tensor);
    return tensor;
  }
  context.ForRanges(
      tensor.rows, tensor.cols, [&](int64_t begin, int64_t end, int) {
        for (int64_t row = begin; row < end; ++row) {
          std::memset(tensor.At(row), 0, tensor.cols * SizeOf(tensor.type));
        }
      });
  return tensor;
}

Tensor ScratchZeros(Context& context, int64_t rows, int64_t cols) {
  if (cols == 0) return {};
  return FillWithZeros(
      context, context.scratch().AllocateTensor(DType::kF32, rows, cols));
}

}  // namespace moe

#include "moe/device/transfer.h"

#include <cstdint>

#include "moe/device/kernels.h"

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

Tensor Upload(Context& context, Tensor tensor) {
  const ConstTensor near = Upload(context, ConstTensor(tensor));
  // It is the caller's memory, or scratch.
  return {const_cast<void*>(near.data), near.type, near.rows, near.cols,
          near.stride};
}

ConstTensor Download(Context& context, ConstTensor tensor, Arena& arena) {
  if (tensor.rows == 0 || !context.DeviceHolds(tensor.data)) return tensor;
  const Tensor copy = AllocateLike(tensor, arena);
  context.stream()->Copy(tensor, copy);
  return copy;
}

Plan Upload(Context& context, const Plan& plan, Arena& keep) {
  if (Reaches(context, plan.offsets.data())) return plan;
  return {.offsets = Upload(context, plan.offsets, keep),
          .tokens = Upload(context, plan.tokens, keep),
          .weights = Upload(context, plan.weights, keep),
          .row_of_assignment = Upload(context, plan.row_of_assignment, keep),
          .assignment_offsets = Upload(context, plan.assignment_offsets, keep),
          .slots = plan.slots,
          .row_bound = plan.rows()};
}

void CopyTensor(Context& context, ConstTensor from, Tensor to) {
  if (to.rows == 0) return;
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
  KernelsOf(context)->FillWithZeros(context, tensor);
  return tensor;
}

Tensor ScratchZeros(Context& context, int64_t rows, int64_t cols) {
  if (cols == 0) return {};
  return FillWithZeros(
      context, context.scratch().AllocateTensor(DType::kF32, rows, cols));
}

}  // namespace moe

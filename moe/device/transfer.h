// Brings values to the side, host or device, that is to work on them. With the
// host's context every function here takes main memory, and copies nothing
// that it need not. A copy between the sides waits for the device.

#ifndef MOE_DEVICE_TRANSFER_H_
#define MOE_DEVICE_TRANSFER_H_

#include <cstdint>
#include <span>

#include "moe/base/arena.h"
#include "moe/base/context.h"
#include "moe/base/tensor.h"
#include "moe/routing/plan.h"

namespace moe {

// Whether work queued on `context` can use the address.
bool Reaches(const Context& context, const void* address);

// `tensor` if the context reaches it, or else a copy in its scratch memory.
ConstTensor Upload(Context& context, ConstTensor tensor);
Tensor Upload(Context& context, Tensor tensor);
// `tensor` if it is in main memory, or else a copy in `arena`, the host's.
ConstTensor Download(Context& context, ConstTensor tensor, Arena& arena);

// The same for arrays. `arena` is on the side that is asked for.
template <typename T>
std::span<const T> Upload(Context& context, std::span<const T> values,
                          Arena& arena) {
  if (values.empty() || Reaches(context, values.data())) return values;
  const std::span<T> copy = arena.Allocate<T>(std::ssize(values));
  context.stream()->Copy(values.data(), copy.data(), values.size_bytes());
  return copy;
}
template <typename T>
std::span<const T> Download(Context& context, std::span<const T> values,
                            Arena& arena) {
  if (values.empty() || !context.DeviceHolds(values.data())) return values;
  const std::span<T> copy = arena.Allocate<T>(std::ssize(values));
  context.stream()->Copy(values.data(), copy.data(), values.size_bytes());
  return copy;
}

// The same for a plan in main memory. To sum by token, a device needs its way
// back from tokens to rows.
Plan Upload(Context& context, const Plan& plan, Arena& keep);

// Between tensors of one shape, each on either side, converting the type.
void CopyTensor(Context& context, ConstTensor from, Tensor to);

// `tensor` is on the context's side. Returns it.
Tensor FillWithZeros(const Context& context, Tensor tensor);
// An f32 tensor of zeros in scratch memory. Absent if it has no columns.
Tensor ScratchZeros(Context& context, int64_t rows, int64_t cols);

}  // namespace moe

#endif  // MOE_DEVICE_TRANSFER_H_

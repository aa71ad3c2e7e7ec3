// Work on the rows of a plan, on the host or on a device, as the context says.
// Below, row r belongs to group e and token t and has weight w. Results are
// f32, and have the same bits for any number of threads.

#ifndef MOE_DEVICE_ROWS_H_
#define MOE_DEVICE_ROWS_H_

#include <span>

#include "moe/base/context.h"
#include "moe/base/tensor.h"
#include "moe/device/kernels.h"
#include "moe/routing/plan.h"

namespace moe {

// to[r] = w * from[t]. `to` may be bf16.
inline void GatherRows(Context& context, const Plan& plan, ConstTensor from,
                       Tensor to) {
  KernelsOf(context)->GatherRows(context, plan, from, to);
}

// y[t] += w * from[r or t]
inline void SumRows(Context& context, const Plan& plan, ConstTensor from, By by,
                    Tensor y) {
  KernelsOf(context)->SumRows(context, plan, from, by, y);
}

// products[r] = a[t] . b[r or t], unless `products` is empty.
inline void DotRows(Context& context, const Plan& plan, ConstTensor a,
                    ConstTensor b, By by, std::span<float> products) {
  if (!products.empty())
    KernelsOf(context)->DotRows(context, plan, a, b, by, products);
}

// sums[e] += w * from[r]
inline void SumGroups(Context& context, const Plan& plan, ConstTensor from,
                      Tensor sums) {
  KernelsOf(context)->SumGroups(context, plan, from, sums);
}

}  // namespace moe

#endif  // MOE_DEVICE_ROWS_H_

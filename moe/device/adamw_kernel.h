// One AdamW step on a run of values, with SIMD. A value's result does not
// depend on where the run starts or ends.

#ifndef MOE_DEVICE_ADAMW_KERNEL_H_
#define MOE_DEVICE_ADAMW_KERNEL_H_

#include <cstdint>

#include "moe/base/tensor.h"
#include "moe/math/adamw.h"

namespace moe {

// Updates `count` values in place, and also stores the new weights at `copy`,
// rounded to `copy_type`. An f32 copy may be the weights themselves.
void ApplyAdamW(const AdamWStep& step, AdamWArrays arrays, int64_t count,
                DType copy_type, void* copy);

}  // namespace moe

#endif  // MOE_DEVICE_ADAMW_KERNEL_H_

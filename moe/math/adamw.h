// The numbers and arrays that one AdamW step needs. moe/math/adamw.inc applies
// them.

#ifndef MOE_MATH_ADAMW_H_
#define MOE_MATH_ADAMW_H_

#include <cstdint>

namespace moe {

struct AdamWStep {
  float gradient_scale;  // From clipping.
  float beta1;
  float one_minus_beta1;
  float beta2;
  float one_minus_beta2;
  float decay;  // 1 - learning rate * weight decay.
  // Both bias corrections are folded into these two.
  float step_size;
  float epsilon;
};

struct AdamWArrays {
  AdamWArrays operator+(int64_t offset) const {
    return {gradient + offset, weights + offset, first_moment + offset,
            second_moment + offset};
  }

  const float* gradient;
  float* weights;
  float* first_moment;
  float* second_moment;
};

}  // namespace moe

#endif  // MOE_MATH_ADAMW_H_

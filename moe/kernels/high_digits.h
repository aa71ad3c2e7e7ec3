// Inputs for weights that are not rotated, and so meet outliers as they are.

#ifndef MOE_KERNELS_HIGH_DIGITS_H_
#define MOE_KERNELS_HIGH_DIGITS_H_

#include <cstdint>

namespace moe {

// A Quantizer whose notes are an InputBlock. The steps with the largest values
// get a second digit, so that the scale suits the rest. That is about as
// accurate as a scale for every 32 values, and costs the kernel 3% more.
void QuantizeWithHighDigits(const float* values, int64_t count, uint32_t* codes,
                            uint32_t* notes);

}  // namespace moe

#endif  // MOE_KERNELS_HIGH_DIGITS_H_

// Selection on one row of scores, with SIMD. Among equal values the lowest
// index wins. NaN ranks above everything, so that it stays visible.

#ifndef MOE_SIMD_TOP_K_H_
#define MOE_SIMD_TOP_K_H_

#include <cstdint>
#include <span>

#include "moe/base/tensor.h"

namespace moe {

// Fills `indices` with those of the largest values, by falling value. Returns
// the part that it filled, which is shorter if there are too few values.
std::span<int32_t> TopK(std::span<const float> values,
                        std::span<int32_t> indices);

// Splits `scores` into `groups` equal runs, and sets all but the best `kept`
// runs to minus infinity. A run's score is the sum of its best `top` values.
// `groups` divides the length and is at most kMostGroups; `top` is from 1 to
// kMostGroups. With groups <= 1 or kept <= 0 there is no limit.
void MaskGroups(std::span<float> scores, int64_t groups, int64_t kept,
                int64_t top);

inline constexpr int64_t kMostGroups = 1024;

// The same for each row of an f32 tensor, and about twice as fast: one row's
// work is a chain of latencies, which those of its neighbours can fill.
// `indices` is [rows, k], and k is at most the length of a row.
void TopKOfRows(ConstTensor values, int64_t k, int32_t* indices);
void MaskGroupsOfRows(Tensor scores, int64_t groups, int64_t kept, int64_t top);

}  // namespace moe

#endif  // MOE_SIMD_TOP_K_H_

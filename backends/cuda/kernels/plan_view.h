// A Plan, for a kernel. It fills in what the plan's empty arrays stand for.

#ifndef BACKENDS_CUDA_KERNELS_PLAN_VIEW_H_
#define BACKENDS_CUDA_KERNELS_PLAN_VIEW_H_

#include <cstdint>
#include <span>

#include "cuda_runtime.h"
#include "moe/routing/plan.h"

namespace moe::cuda {

template <typename T>
T* DataOrNull(std::span<T> values) {
  return values.empty() ? nullptr : values.data();
}

class PlanView {
 public:
  // A plan of one group with no offsets may be cut into `parts` even groups.
  explicit PlanView(const Plan& plan, int parts = 1)
      : offsets_(DataOrNull(plan.offsets)),
        tokens_(DataOrNull(plan.tokens)),
        weights_(DataOrNull(plan.weights)),
        row_of_assignment_(DataOrNull(plan.row_of_assignment)),
        assignment_offsets_(DataOrNull(plan.assignment_offsets)),
        rows_(plan.rows()),
        slots_(plan.slots),
        groups_(static_cast<int>(plan.groups()) * parts) {}

  constexpr int groups() const { return groups_; }

  // The first row of a group, or, for groups(), the end of the last.
  __device__ int64_t Start(int group) const {
    if (offsets_ != nullptr) return offsets_[group];
    return groups_ == 1 ? rows_ * group : rows_ * group / groups_;
  }
  __device__ bool IsUsed(int64_t row) const {
    return row >= Start(0) && row < Start(groups_);
  }
  // `row` is used.
  __device__ int GroupOf(int64_t row) const {
    int low = 0;
    for (int high = groups_; high - low > 1;) {
      const int middle = (low + high) / 2;
      if (Start(middle) <= row) {
        low = middle;
      } else {
        high = middle;
      }
    }
    return low;
  }

  // Where a tensor that goes `by` rows or tokens keeps what `row` needs.
  __device__ int64_t Index(int64_t row, By by) const {
    return by == By::kRow || tokens_ == nullptr ? row : tokens_[row];
  }
  __device__ float Weight(int64_t row) const {
    return weights_ == nullptr ? 1.0F : weights_[row];
  }

  __device__ int64_t FirstAssignment(int64_t token) const {
    return assignment_offsets_ == nullptr ? token * slots_
                                          : assignment_offsets_[token];
  }
  // It may be a row that is not used.
  __device__ int64_t RowOf(int64_t assignment) const {
    return row_of_assignment_ == nullptr ? assignment
                                         : row_of_assignment_[assignment];
  }

 private:
  const int64_t* offsets_;
  const int32_t* tokens_;
  const float* weights_;
  const int64_t* row_of_assignment_;
  const int64_t* assignment_offsets_;
  int64_t rows_;
  int64_t slots_;
  int groups_;
};

}  // namespace moe::cuda

#endif  // BACKENDS_CUDA_KERNELS_PLAN_VIEW_H_

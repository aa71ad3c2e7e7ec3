// Gathering, summing and copying rows. No sum uses an atomic: whoever owns a
// result fetches its terms, in a fixed order.

#include <cstdint>
#include <span>

#include "backends/cuda/kernels/gpu_kernels.h"
#include "backends/cuda/kernels/launch.h"
#include "backends/cuda/kernels/plan_view.h"

namespace moe::cuda {
namespace {

// The weighted sum of a token's rows, at one vector.
__device__ Vector SumOfToken(const PlanView& plan, const Rows& from, By by,
                             int64_t token, int col) {
  constexpr int kInFlight = 4;
  const int64_t first_row = plan.Start(0);
  const int64_t end_row = plan.Start(plan.groups());
  const int64_t end = plan.FirstAssignment(token + 1);
  Vector sum;
  for (int64_t first = plan.FirstAssignment(token); first < end;
       first += kInFlight) {
    int64_t rows[kInFlight];
    MOE_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      rows[i] = first + i < end ? plan.RowOf(first + i) : -1;
    }
    Rows::Raw terms[kInFlight];
    float weights[kInFlight] = {};
    MOE_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      if (rows[i] < first_row || rows[i] >= end_row) continue;
      weights[i] = plan.Weight(rows[i]);
      terms[i] = from.Fetch(by == By::kRow ? rows[i] : token, col);
    }
    MOE_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      sum.AddScaled(weights[i], from.Widen(terms[i]));
    }
  }
  return sum;
}

// A block sums a strip of one group's columns: each warp some of the rows.
__global__ void __launch_bounds__(kBlockThreads)
    SumGroupsKernel(PlanView plan, Rows from, Rows sums) {
  const auto group = static_cast<int>(blockIdx.x);
  const auto col = static_cast<int>(blockIdx.y * kWarp + threadIdx.x) * kVector;
  Vector sum;
  for (int64_t row = plan.Start(group) + threadIdx.y,
               end = plan.Start(group + 1);
       row < end; row += blockDim.y) {
    sum.AddScaled(plan.Weight(row), from.Load(row, col));
  }
  auto* parts = SharedMemory<Vector>();
  parts[threadIdx.y * kWarp + threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y > 0) return;
  Vector total = sums.Load(group, col);
  for (unsigned warp = 0; warp < blockDim.y; ++warp) {
    total.AddScaled(1, parts[warp * kWarp + threadIdx.x]);
  }
  sums.Store(group, col, total);
}

}  // namespace

ConstTensor Fitted(Context& context, ConstTensor tensor, DType type,
                   int64_t cols) {
  if (Fits(tensor, type, cols)) return tensor;
  const Tensor copy = context.scratch().AllocateTensor(type, tensor.rows, cols);
  KernelsOf(context)->CopyRows(context, tensor, {}, copy);
  return copy;
}

void GpuKernels::CopyRows(Context& context, ConstTensor from,
                          std::span<const int64_t> picks, Tensor to) const {
  const Rows source(from);
  const Rows target(to);
  const int64_t* picked = DataOrNull(picks);
  ForEachVector(
      context, to.rows, to.cols, [=] __device__(int64_t row, int col) {
        const int64_t pick = picked == nullptr ? row : picked[row];
        target.Store(row, col, pick < 0 ? Vector() : source.Load(pick, col));
      });
}

void GpuKernels::GatherRows(Context& context, const Plan& plan,
                            ConstTensor from, Tensor to) const {
  const PlanView view(plan);
  const Rows source(from);
  const Rows target(to);
  ForEachVector(
      context, plan.rows(), to.cols, [=] __device__(int64_t row, int col) {
        if (!view.IsUsed(row)) return;
        target.Store(
            row, col,
            source.Load(view.Index(row, By::kToken), col) * view.Weight(row));
      });
}

void GpuKernels::SumRows(Context& context, const Plan& plan, ConstTensor from,
                         By by, Tensor y) const {
  if (plan.rows() == 0) return;
  const PlanView view(plan);
  const Rows source(from);
  const Rows target(y);
  ForEachVector(context, y.rows, y.cols,
                [=] __device__(int64_t token, int col) {
                  const Rows::Raw before = target.Fetch(token, col);
                  Vector sum = SumOfToken(view, source, by, token, col);
                  sum.AddScaled(1, target.Widen(before));
                  target.Store(token, col, sum);
                });
}

void GpuKernels::DotRows(Context& context, const Plan& plan, ConstTensor a,
                         ConstTensor b, By by,
                         std::span<float> products) const {
  const PlanView view(plan);
  const Rows left(a);
  const Rows right(b);
  float* results = products.data();
  ForEachRow(context, plan.rows(), [=] __device__(int64_t row) {
    if (!view.IsUsed(row)) return;
    float sum = 0;
    ForLanesVectors(left.cols(), [&](int col) {
      sum += left.Load(view.Index(row, By::kToken), col)
                 .Dot(right.Load(view.Index(row, by), col));
    });
    sum = WarpSum(sum);
    if (Lane() == 0) results[row] = sum;
  });
}

void GpuKernels::SumGroups(Context& context, const Plan& plan, ConstTensor from,
                           Tensor sums) const {
  Launch(context, SumGroupsKernel,
         {dim3(plan.groups(), CeilDiv(sums.cols, int64_t{kWarp} * kVector)),
          dim3(kWarp, kBlockThreads / kWarp), kBlockThreads * sizeof(Vector)},
         PlanView(plan), Rows(from), Rows(sums));
}

}  // namespace moe::cuda

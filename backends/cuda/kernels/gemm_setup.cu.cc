#include "backends/cuda/kernels/gemm_setup.h"

#include <algorithm>
#include <cstdint>

#include "backends/cuda/gemm.h"
#include "backends/cuda/kernels/launch.h"
#include "backends/cuda/kernels/plan_view.h"

namespace moe::cuda {
namespace {

// One of a GEMM's three matrices, for all the groups.
struct Operand {
  // Has a row for each of the plan's.
  static Operand OfRows(ConstTensor tensor) {
    return {Rows(tensor), tensor.stride, 0};
  }
  // Has a matrix for each group.
  static Operand OfGroups(ConstTensor tensor, int64_t groups) {
    return {Rows(tensor), tensor.stride, tensor.rows / groups};
  }

  __device__ void* Start(int group, int64_t first_row) const {
    return rows.At(group_rows == 0 ? first_row : group * group_rows, 0);
  }

  Rows rows;
  int64_t stride;
  int64_t group_rows;
};

__global__ void __launch_bounds__(kBlockThreads)
    DescribeKernel(PlanView plan, Operand a, Operand b, Operand d,
                   GroupedGemm gemm) {
  const auto group = static_cast<int>(blockIdx.x * blockDim.x + threadIdx.x);
  if (group >= gemm.groups) return;
  const int64_t first = plan.Start(group);
  const auto rows = static_cast<int>(plan.Start(group + 1) - first);
  GemmSize size{rows, d.rows.cols(), a.rows.cols()};
  if (IsWeightGradient(gemm.product) && rows > 0) {
    size = {a.rows.cols(), d.rows.cols(), rows};
  }
  gemm.sizes[group] = size;
  gemm.a[group] = a.Start(group, first);
  gemm.b[group] = b.Start(group, first);
  gemm.d[group] = d.Start(group, first);
  gemm.a_strides[group] = a.stride;
  gemm.b_strides[group] = b.stride;
  gemm.d_strides[group] = d.stride;
}

// The GEMM leaves out a group with no rows.
__global__ void __launch_bounds__(kBlockThreads)
    ClearIdleGroupsKernel(PlanView plan, float4* sums, int64_t group_size) {
  const auto group = static_cast<int>(blockIdx.x);
  if (plan.Start(group) < plan.Start(group + 1)) return;
  for (int64_t i = int64_t{blockIdx.y} * kBlockThreads + threadIdx.x;
       i < group_size; i += int64_t{gridDim.y} * kBlockThreads) {
    sums[group * group_size + i] = {};
  }
}

void Run(Context& context, const PlanView& plan, GroupedGemm gemm,
         const Operand& a, const Operand& b, const Operand& d) {
  Arena& arena = context.scratch();
  const Arena::Scope scope(arena);
  const int groups = gemm.groups = plan.groups();
  gemm.sizes = arena.Allocate<GemmSize>(groups).data();
  gemm.a = arena.Allocate<const void*>(groups).data();
  gemm.b = arena.Allocate<const void*>(groups).data();
  gemm.d = arena.Allocate<void*>(groups).data();
  gemm.a_strides = arena.Allocate<int64_t>(groups).data();
  gemm.b_strides = arena.Allocate<int64_t>(groups).data();
  gemm.d_strides = arena.Allocate<int64_t>(groups).data();
  Launch(context, DescribeKernel,
         {dim3(CeilDiv(groups, kBlockThreads)), dim3(kBlockThreads)}, plan, a,
         b, d, gemm);
  RunGemm(context, gemm);
}

void MultiplyBy(Context& context, Product product, const Plan& plan,
                ConstTensor from, ConstTensor weights, Tensor to) {
  Run(context, PlanView(plan), {.product = product, .type = from.type},
      Operand::OfRows(from), Operand::OfGroups(weights, plan.groups()),
      Operand::OfRows(to));
}

// `sums` is contiguous, and has the padded shape.
void SumOuterProductsInto(Context& context, const PlanView& plan,
                          ConstTensor grad_outputs, ConstTensor inputs,
                          Tensor sums, bool overwrite) {
  if (overwrite) {
    constexpr int64_t kMostBlocks = 32;
    const int64_t size =
        grad_outputs.cols * inputs.cols * SizeOf(sums.type) / 16;
    Launch(context, ClearIdleGroupsKernel,
           {dim3(plan.groups(),
                 std::min(CeilDiv(size, kBlockThreads), kMostBlocks)),
            dim3(kBlockThreads)},
           plan, static_cast<float4*>(sums.data), size);
  }
  Run(context, plan,
      {.product = sums.type == DType::kF32 ? Product::kWeightGradient
                                           : Product::kRoundedWeightGradient,
       .type = inputs.type,
       .accumulates = !overwrite},
      Operand::OfRows(grad_outputs), Operand::OfRows(inputs),
      Operand::OfGroups(sums, plan.groups()));
}

// One small matrix with many rows, such as a router's, has too few tiles to
// fill a GPU. Its rows are cut into parts, whose sums are added afterwards.
int PartsFor(const Plan& plan, const WeightGradient& gradient) {
  constexpr int64_t kLargestMatrix = 1 << 20;
  constexpr int64_t kShortestPart = 256;
  constexpr int64_t kMostParts = 16;
  if (!plan.offsets.empty() ||
      gradient.values.rows * gradient.values.cols > kLargestMatrix)
    return 1;
  return static_cast<int>(
      std::clamp<int64_t>(plan.rows() / kShortestPart, 1, kMostParts));
}

}  // namespace

void MultiplyRows(Context& context, const Plan& plan, ConstTensor inputs,
                  ConstTensor weights, Tensor outputs) {
  MultiplyBy(context,
             outputs.type == inputs.type ? Product::kForward
                                         : Product::kUnroundedForward,
             plan, inputs, weights, outputs);
}

void MultiplyRowsBack(Context& context, const Plan& plan,
                      ConstTensor grad_outputs, ConstTensor weights,
                      Tensor grad_inputs) {
  MultiplyBy(context, Product::kInputGradient, plan, grad_outputs, weights,
             grad_inputs);
}

void SumOuterProducts(Context& context, const Plan& plan,
                      ConstTensor grad_outputs, ConstTensor inputs,
                      const WeightGradient& gradient, int terms) {
  const int parts = PartsFor(plan, gradient);
  const PlanView view(plan, parts);
  const Tensor target = gradient.values;
  const int64_t rows = target.rows / plan.groups();
  const int64_t padded_rows = grad_outputs.cols / terms;
  const int summands = parts * terms;
  const bool overwrite = gradient.overwrite;
  const bool gemm_can_store =
      target.type == DType::kF32 || (overwrite && target.type == inputs.type);
  if (gemm_can_store && summands == 1 && rows == padded_rows &&
      target.cols == inputs.cols && IsAligned(target)) {
    return SumOuterProductsInto(context, view, grad_outputs, inputs, target,
                                overwrite);
  }
  const Arena::Scope scope(context.scratch());
  const Tensor padded = context.scratch().AllocateTensor(
      DType::kF32, view.groups() * grad_outputs.cols, inputs.cols);
  SumOuterProductsInto(context, view, grad_outputs, inputs, padded, true);
  const Rows from(padded);
  const Rows to(target);
  ForEachVector(
      context, target.rows, target.cols, [=] __device__(int64_t row, int col) {
        Vector sum = overwrite ? Vector() : to.Load(row, col);
        const int64_t first = row / rows * summands * padded_rows + row % rows;
        for (int i = 0; i < summands; ++i)
          sum.AddScaled(1, from.Load(first + i * padded_rows, col));
        to.Store(row, col, sum);
      });
}

}  // namespace moe::cuda

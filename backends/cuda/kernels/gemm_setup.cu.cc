// Describes a plan's products to CUTLASS's grouped GEMM, on the GPU, so that
// the host never waits to learn the size of a group.

#include <algorithm>
#include <cstdint>

#include "backends/cuda/gemm.h"
#include "backends/cuda/kernels/launch.h"
#include "backends/cuda/kernels/plan_view.h"
#include "backends/cuda/products.h"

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
  FollowEarlierKernels();
  const auto group = static_cast<int>(blockIdx.x * blockDim.x + threadIdx.x);
  if (group >= gemm.groups) return;
  const int64_t first = plan.Start(group);
  const auto rows = static_cast<int>(plan.Start(group + 1) - first);
  GemmSize size{rows, d.rows.cols(), a.rows.cols()};
  if (gemm.product == Product::kWeightGradient && rows > 0) {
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
  FollowEarlierKernels();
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
  Run(context, PlanView(plan),
      {.product = product, .type = from.type, .result = to.type},
      Operand::OfRows(from), Operand::OfGroups(weights, plan.groups()),
      Operand::OfRows(to));
}

}  // namespace

void Products::Multiply(Context& context, const Plan& plan, PlanRows inputs,
                        ConstTensor weights, Tensor outputs) const {
  MultiplyBy(context, Product::kForward, plan, inputs.tensor, weights, outputs);
}

void Products::MultiplyBack(Context& context, const Plan& plan,
                            PlanRows grad_outputs, ConstTensor weights,
                            Tensor grad_inputs) const {
  MultiplyBy(context, Product::kInputGradient, plan, grad_outputs.tensor,
             weights, grad_inputs);
}

void Products::SumOuterProducts(Context& context, const PlanView& plan,
                                PlanRows grad_outputs, PlanRows inputs,
                                Tensor sums, bool overwrite) const {
  if (overwrite) {
    constexpr int64_t kMostBlocks = 32;
    const int64_t size =
        grad_outputs.tensor.cols * sums.cols * SizeOf(sums.type) / 16;
    Launch(context, ClearIdleGroupsKernel,
           {dim3(plan.groups(),
                 std::min(CeilDiv(size, kBlockThreads), kMostBlocks)),
            dim3(kBlockThreads)},
           plan, static_cast<float4*>(sums.data), size);
  }
  Run(context, plan,
      {.product = Product::kWeightGradient,
       .type = inputs.tensor.type,
       .result = sums.type,
       .accumulates = !overwrite},
      Operand::OfRows(grad_outputs.tensor), Operand::OfRows(inputs.tensor),
      Operand::OfGroups(sums, plan.groups()));
}

}  // namespace moe::cuda

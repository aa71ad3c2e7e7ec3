// Products on Hopper, whose kernel gathers rows as it loads them and activates
// its sums before they reach memory.

#include <cstdint>
#include <cstdlib>
#include <type_traits>

#include "absl/base/no_destructor.h"
#include "absl/strings/str_cat.h"
#include "backends/cuda/hopper/kernel.h"
#include "backends/cuda/kernels/dequantize.h"
#include "backends/cuda/products.h"
#include "cudaTypedefs.h"
#include "moe/base/status.h"

namespace moe::cuda {
namespace hopper {
namespace {

// `tensor` has that many groups of rows, and a slab never runs into the next.
CUtensorMap MapSlabs(ConstTensor tensor, int64_t groups) {
  static const auto encode =
      reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(
          DriverFunction("cuTensorMapEncodeTiled"));
  const auto rows = static_cast<cuuint64_t>(tensor.rows / groups);
  const cuuint64_t pitch = tensor.stride * sizeof(BFloat16);
  const cuuint64_t sizes[] = {static_cast<cuuint64_t>(tensor.cols), rows,
                              static_cast<cuuint64_t>(groups)};
  const cuuint64_t pitches[] = {pitch, rows * pitch};
  const cuuint32_t box[] = {kSide, kSide, 1};
  const cuuint32_t spacing[] = {1, 1, 1};
  CUtensorMap map;
  const CUresult result =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 3,
             const_cast<void*>(tensor.data), sizes, pitches, box, spacing,
             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CUtensorMapL2promotion(
                 Knob("PROMOTE", CU_TENSOR_MAP_L2_PROMOTION_L2_256B)),
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result == CUDA_SUCCESS) return map;
  throw DeviceFailure(absl::InternalError(
      absl::StrCat("CUDA failed while describing a tensor: error ", result)));
}

Source SourceOf(const PlanView& plan, PlanRows rows, int64_t groups) {
  const ConstTensor tensor = rows.tensor;
  return {MapSlabs(tensor, groups), static_cast<const char*>(tensor.data),
          static_cast<uint32_t>(tensor.stride * sizeof(BFloat16)),
          static_cast<int>(tensor.cols),
          rows.by == By::kToken ? plan.tokens() : nullptr};
}

// D has `n` columns. If `gated`, B has as many again, for the up rows.
template <Product kProduct, typename Memory, typename Result>
void RunWith(Context& context, const PlanView& plan, PlanRows a, PlanRows b,
             int64_t n, const Result& result, bool gated) {
  constexpr int kBytes = sizeof(Memory) + Memory::kAlignment;
  const auto kernel = ProductKernel<kProduct, Result, Memory>;
  const Gpu& gpu = GpuOf(context);
  const Gpu::Use use(gpu);
  // This also gives a new thread the context that the driver's calls need.
  Check(cudaFuncSetAttribute(
            kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes),
        "starting a grouped GEMM");
  const int spacing = gated ? kTileCols / 2 : kTileCols;
  const int groups = kProduct == Product::kWeightGradient ? 1 : plan.groups();
  Launch(context, kernel, {dim3(gpu.multiprocessors()), dim3(kThreads), kBytes},
         Job<Result>{
             .a = SourceOf(plan, a, 1),
             .b = SourceOf(plan, b, groups),
             .shape = {.plan = plan,
                       .other_side = static_cast<int>(a.tensor.cols),
                       .tiles_across = static_cast<int>(CeilDiv(n, spacing)),
                       .second_pair = gated ? static_cast<int>(n) : 2 * kSide,
                       .tile_spacing = spacing},
             .result = result,
             .ahead = Knob("AHEAD", 0)});
}

template <Product kProduct, typename Result>
void Run(Context& context, const PlanView& plan, PlanRows a, PlanRows b,
         int64_t n, const Result& result, bool gated = false) {
  if (std::is_same_v<Result, StoreFloats> || Knob("STAGES", 3) == 4) {
    RunWith<kProduct, Pipeline<4, 1>>(context, plan, a, b, n, result, gated);
  } else if constexpr (!std::is_same_v<Result, StoreFloats>) {
    RunWith<kProduct, Pipeline<3, 2>>(context, plan, a, b, n, result, gated);
  }
}

template <Product kProduct>
void RunInto(Context& context, const PlanView& plan, PlanRows a, PlanRows b,
             Tensor d, bool adds = false) {
  if (d.type == DType::kBF16) {
    Run<kProduct>(context, plan, a, b, d.cols, StoreRounded{PackedRows(d)});
  } else if constexpr (kProduct != Product::kInputGradient) {
    Run<kProduct>(
        context, plan, a, b, d.cols,
        StoreFloats{d.Row(0), d.stride, static_cast<int>(d.cols), adds});
  }
}

// Whether a pre-activation that makes `cols` values has whole vectors.
template <typename... Tensors>
bool ArePacked(int64_t cols, const Tensors&... tensors) {
  return cols % kVector == 0 && (PackedRows::Suits(tensors) && ...);
}

void SumColumns(Context& context, const PlanView& plan, ConstTensor terms,
                float* sums) {
  const Rows from(terms);
  ForEachVector(context, terms.rows, 1, [=] __device__(int64_t row, int) {
    if (!plan.IsUsed(row)) return;
    float sum = 0;
    for (int col = 0; col < from.cols(); ++col) sum += from.LoadOne(row, col);
    sums[row] = sum;
  });
}

class Fused final : public Products {
 public:
  PlanRows Prepare(Context& context, const Plan& plan, PlanRows rows,
                   DType type, int64_t cols) const override {
    if (Knob("GATHER", 0))
      return Products::Prepare(context, plan, rows, type, cols);
    return {Fitted(context, rows.tensor, type, cols), rows.by};
  }

  void Multiply(Context& context, const Plan& plan, PlanRows inputs,
                ConstTensor weights, Tensor outputs) const override {
    RunInto<Product::kForward>(context, PlanView(plan), inputs, {weights},
                               outputs);
  }

  void MultiplyBack(Context& context, const Plan& plan, PlanRows grad_outputs,
                    ConstTensor weights, Tensor grad_inputs) const override {
    RunInto<Product::kInputGradient>(context, PlanView(plan), grad_outputs,
                                     {weights}, grad_inputs);
  }

  void SumOuterProducts(Context& context, const PlanView& plan,
                        PlanRows grad_outputs, PlanRows inputs, Tensor sums,
                        bool overwrite) const override {
    RunInto<Product::kWeightGradient>(context, plan, grad_outputs, inputs, sums,
                                      !overwrite);
  }

  void MultiplyAndActivate(Context& context, const Plan& plan, PlanRows inputs,
                           const GpuMatrix& matrix,
                           const Epilogue& epilogue) const override {
    const int64_t cols = epilogue.hidden.cols;
    if (epilogue.only_stores() || Knob("UNFUSED", 0) ||
        !ArePacked(cols, epilogue.hidden, epilogue.pre, epilogue.addend)) {
      return Products::MultiplyAndActivate(context, plan, inputs, matrix,
                                           epilogue);
    }
    WithFloats(
        context, plan, matrix, [&](const Plan& part, ConstTensor weights) {
          Epilogue own = epilogue;
          if (own.bias.present())
            own.bias.data =
                own.bias.At(part.offsets.data() - plan.offsets.data());
          Run<Product::kForward>(
              context, PlanView(part), inputs, {weights}, cols,
              FinishActivation{Activator<PackedRows>(own)}, epilogue.gated);
        });
  }

  void MultiplyBackAndActivate(
      Context& context, const Plan& plan, PlanRows grad_outputs,
      const GpuMatrix& matrix,
      const ActivationGradient& gradient) const override {
    const int64_t cols = matrix.spec().cols();
    if (matrix.spec().format.rotated() || Knob("UNFUSED", 0) ||
        !ArePacked(cols, gradient.pre, gradient.grad_pre,
                   gradient.weighted_hidden)) {
      return Products::MultiplyBackAndActivate(context, plan, grad_outputs,
                                               matrix, gradient);
    }
    const Arena::Scope scope(context.scratch());
    const Tensor dots =
        gradient.grad_weights.empty()
            ? Tensor()
            : context.scratch().AllocateTensor(DType::kF32, plan.rows(),
                                               CeilDiv(cols, kTileCols));
    const FinishActivationBackward finisher{{plan, gradient}, Rows(dots)};
    WithFloats(
        context, plan, matrix, [&](const Plan& part, ConstTensor weights) {
          Run<Product::kInputGradient>(context, PlanView(part), grad_outputs,
                                       {weights}, cols, finisher);
        });
    SumColumns(context, PlanView(plan), dots, gradient.grad_weights.data());
  }
};

}  // namespace
}  // namespace hopper

const Products* HopperProducts(const Context& context) {
  static const absl::NoDestructor<hopper::Fused> products;
  // So that one GPU can check the GEMMs of both.
  static const bool as_ampere = std::getenv("MOE_AMPERE_GEMM") != nullptr;
  return GpuOf(context).generation() == Gpu::kHopper && !as_ampere
             ? products.get()
             : nullptr;
}

}  // namespace moe::cuda

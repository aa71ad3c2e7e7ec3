// Updating weights: AdamW in one pass over memory, and the gradient's norm.

#include <cstdint>
#include <span>

#include "backends/cuda/gpu_matrix.h"
#include "backends/cuda/kernels/gpu_kernels.h"
#include "backends/cuda/kernels/launch.h"
#include "backends/cuda/kernels/weight_readers.h"
#include "moe/math/scalar.h"

namespace moe::cuda {
namespace {

// An f32 array in a parameter's shape, with all its groups' rows in turn.
Rows RowsLike(const ParameterSpec& spec, const float* values) {
  if (values == nullptr) return Rows({});
  return Rows({values, spec.groups() * spec.rows(), spec.cols()});
}

__device__ uint32_t* StoredRow(const MatrixView& matrix, int64_t row) {
  return matrix.Row(row / matrix.rows, row % matrix.rows);
}

template <typename Reader>
void WidenWith(Context& context, const GpuMatrix& parameter,
               const float* values) {
  const ParameterSpec& spec = parameter.spec();
  const MatrixView matrix = parameter.view();
  const Rows wide = RowsLike(spec, values);
  ForEachVector(context, spec.groups() * spec.rows(), spec.cols(),
                [=] __device__(int64_t row, int col) {
                  wide.Store(row, col,
                             Reader::Load(matrix, StoredRow(matrix, row), col));
                });
}

template <typename Reader>
void StepWith(Context& context, const AdamWStep step, const AdamWArrays& arrays,
              const GpuMatrix& parameter) {
  const ParameterSpec& spec = parameter.spec();
  const MatrixView matrix = parameter.view();
  const Rows gradients = RowsLike(spec, arrays.gradient);
  const Rows masters = RowsLike(spec, arrays.weights);
  const Rows firsts = RowsLike(spec, arrays.first_moment);
  const Rows seconds = RowsLike(spec, arrays.second_moment);
  ForEachVector(context, spec.groups() * spec.rows(), spec.cols(),
                [=] __device__(int64_t row, int col) {
                  uint32_t* stored = StoredRow(matrix, row);
                  const Vector gradient = gradients.Load(row, col);
                  Vector first = firsts.Load(row, col);
                  Vector second = seconds.Load(row, col);
                  Vector weight = masters.present()
                                      ? masters.Load(row, col)
                                      : Reader::Load(matrix, stored, col);
                  MOE_UNROLL
                  for (int i = 0; i < kVector; ++i) {
                    weight[i] = scalar::UpdateWeight(
                        step, gradient[i], weight[i], first[i], second[i]);
                    // The padding stays zero, even under a scale that is not
                    // finite.
                    if (col + i >= gradients.cols()) weight[i] = 0;
                  }
                  firsts.Store(row, col, first);
                  seconds.Store(row, col, second);
                  if (masters.present()) masters.Store(row, col, weight);
                  Reader::Store(stored, col, weight);
                });
}

// The blocks take turns along `values`, so each reads whole lines.
__global__ void __launch_bounds__(kBlockThreads)
    SumSquaresKernel(const float* values, int64_t count, double* sums) {
  constexpr int kInFlight = 4;
  const int64_t step = int64_t{gridDim.x} * kBlockThreads;
  double sum = 0;
  for (int64_t first = int64_t{blockIdx.x} * kBlockThreads + threadIdx.x;
       first < count; first += kInFlight * step) {
    float squares = 0;
    MOE_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      const float value =
          first + i * step < count ? values[first + i * step] : 0;
      squares += value * value;
    }
    sum += squares;
  }
  auto* parts = SharedMemory<double>();
  sum = WarpSum(sum);
  if (Lane() == 0) parts[threadIdx.x / kWarp] = sum;
  __syncthreads();
  if (threadIdx.x > 0) return;
  for (int warp = 1; warp < kBlockThreads / kWarp; ++warp) sum += parts[warp];
  sums[blockIdx.x] = sum;
}

}  // namespace

void GpuKernels::Widen(Context& context, const Parameter& parameter,
                       float* values) const {
  WithFloatReader(
      GpuMatrix::Of(parameter).encoding(), [&]<typename Reader>(Reader) {
        WidenWith<Reader>(context, GpuMatrix::Of(parameter), values);
      });
}

void GpuKernels::StepAdamW(Context& context, const AdamWStep& step,
                           const AdamWArrays& arrays,
                           Parameter& parameter) const {
  auto& matrix = static_cast<GpuMatrix&>(parameter);
  matrix.BeginUpdate(context);
  WithFloatReader(matrix.encoding(), [&]<typename Reader>(Reader) {
    StepWith<Reader>(context, step, arrays, matrix);
  });
}

void GpuKernels::SumSquares(Context& context, std::span<const float> values,
                            std::span<double> sums) const {
  Launch(context, SumSquaresKernel,
         {dim3(sums.size()), dim3(kBlockThreads),
          kBlockThreads / kWarp * sizeof(double)},
         values.data(), std::ssize(values), sums.data());
}

}  // namespace moe::cuda

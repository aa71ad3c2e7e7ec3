#include "backends/cuda/kernels/array_copy.h"

#include <cstdint>

#include "backends/cuda/kernels/launch.h"
#include "backends/cuda/kernels/weight_readers.h"

namespace moe::cuda {
namespace {

// An ArrayView in a parameter's shape, for a kernel. Past its ends it is zero.
class ArrayRows {
 public:
  ArrayRows(const ArrayView& values, const ParameterSpec& spec)
      : values_(values),
        rows_(static_cast<int>(spec.rows())),
        cols_(static_cast<int>(spec.cols())),
        rows_alternate_(values.interleaved && spec.shape.size() == 3),
        cols_alternate_(values.interleaved && !rows_alternate_) {}

  __device__ Vector Load(int64_t group, int row, int col) const {
    Vector v;
    if (row >= rows_) return v;
    const int64_t start =
        group * values_.group_stride +
        (rows_alternate_ ? Alternated(row, rows_) : row) * values_.row_stride;
    MOE_UNROLL
    for (int i = 0; i < kVector; ++i) {
      if (col + i >= cols_) continue;
      const int stored = cols_alternate_ ? Alternated(col + i, cols_) : col + i;
      v[i] = ValueAt(start + stored * values_.col_stride);
    }
    return v;
  }

 private:
  __device__ static int Alternated(int output, int outputs) {
    return output < outputs / 2 ? 2 * output : 2 * output - outputs + 1;
  }

  __device__ float ValueAt(int64_t index) const {
    if (values_.type == Scalar::kF32)
      return static_cast<const float*>(values_.data)[index];
    const uint16_t bits = static_cast<const uint16_t*>(values_.data)[index];
    return values_.type == Scalar::kBF16 ? LowHalf(bits)
                                         : F16Reader::Widen(bits);
  }

  ArrayView values_;
  int rows_;
  int cols_;
  bool rows_alternate_;
  bool cols_alternate_;
};

template <typename Reader>
void CopyWith(Context& context, const ArrayRows source, int64_t groups,
              const MatrixView matrix) {
  ForEachVector(
      context, groups * matrix.padded_rows, matrix.padded_cols,
      [=] __device__(int64_t row, int col) {
        Reader::Store(
            matrix.Row(0, row), col,
            source.Load(row / matrix.padded_rows,
                        static_cast<int>(row % matrix.padded_rows), col));
      });
}

}  // namespace

void CopyToMatrix(Context& context, const ArrayView& values,
                  const GpuMatrix& matrix) {
  WithFloatReader(matrix.encoding(), [&]<typename Reader>(Reader) {
    CopyWith<Reader>(context, ArrayRows(values, matrix.spec()),
                     matrix.spec().groups(), matrix.view());
  });
}

void Gpu::ReadArray(Context& context, const ArrayView& values,
                    const ParameterSpec& spec, Tensor to) const {
  const ArrayRows source(values, spec);
  const Rows target(to);
  const int64_t rows = spec.rows();
  ForEachVector(
      context, to.rows, to.cols, [=] __device__(int64_t row, int col) {
        target.Store(
            row, col,
            source.Load(row / rows, static_cast<int>(row % rows), col));
      });
}

}  // namespace moe::cuda

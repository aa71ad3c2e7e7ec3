// A weight matrix in a GPU's memory: the rows of its Format, unchanged. So that
// any shape suits 16-byte loads and CUTLASS, each group is padded with zeros to
// whole vectors of rows, and a row of floats to whole vectors of columns.

#ifndef BACKENDS_CUDA_GPU_MATRIX_H_
#define BACKENDS_CUDA_GPU_MATRIX_H_

#include <cstdint>

#include "backends/cuda/layout.h"
#include "moe/base/buffer.h"
#include "moe/base/tensor.h"
#include "moe/formats/format.h"
#include "moe/parameters/parameter.h"

namespace moe::cuda {

// What a kernel needs to find a row.
struct MatrixView {
  constexpr uint32_t* Row(int64_t group, int64_t row) const {
    return words + (group * padded_rows + row) * row_words;
  }

  uint32_t* words;
  int64_t row_words;
  int rows;
  int padded_rows;
  // The columns that a product runs over: whole vectors, and whole granules.
  int padded_cols;
  int coded_cols;  // Those of them that a quantised row has codes for.
  BlockGeometry geometry;
  int block_words;  // Of a whole block.
};

class GpuMatrix final : public Parameter {
 public:
  using Parameter::CountWrite;
  using Parameter::Parameter;

  // `parameter` is from the CUDA backend's NewMatrix.
  static const GpuMatrix& Of(const Parameter& parameter) {
    return static_cast<const GpuMatrix&>(parameter);
  }

  // The type in which products with a matrix of `format` are taken.
  static DType ProductType(const Format& format);
  DType product_type() const { return ProductType(spec().format); }

  MatrixView view() const;

  // Ends any borrowing. The values are then unspecified.
  void UseOwnMemory();
  // As DeviceKernels::Lend.
  bool Borrow(ConstTensor values);

  bool LivesOnDevice() const override { return true; }
  void ReadEncoded(RowRange range, uint32_t* words) const override;

 private:
  absl::Status Store(Context& context, EncodedRows source) override;

  Buffer words_;
  uint32_t* borrowed_ = nullptr;
};

}  // namespace moe::cuda

#endif  // BACKENDS_CUDA_GPU_MATRIX_H_

// A weight matrix in a GPU's memory: the rows of its Format, unchanged. So that
// any shape suits 16-byte loads and CUTLASS, each group is padded with zeros to
// whole vectors of rows, and a row of floats to whole vectors of columns.
//
// A format that no kernel can read is decoded on the host as it is written. The
// GPU then holds bf16, and the host the rows themselves.

#ifndef BACKENDS_CUDA_GPU_MATRIX_H_
#define BACKENDS_CUDA_GPU_MATRIX_H_

#include <cstdint>

#include "backends/cuda/gpu.h"
#include "backends/cuda/layout.h"
#include "moe/base/buffer.h"
#include "moe/base/tensor.h"
#include "moe/formats/affine_layout.h"
#include "moe/formats/format.h"
#include "moe/parameters/parameter.h"

namespace moe::cuda {

// What the words on the GPU are. Each has a reader in kernels/weight_readers.h.
enum class Encoding : uint8_t {
  kF32,
  kBF16,
  kF16,
  kInt8,
  kInt4,
  kMxfp4,
  kFp8,
  kInt4Grouped,
  kNvfp4,
  kAffine
};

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
  int block_words;      // Of a whole block.
  AffineLayout affine;  // Only for Encoding::kAffine.
};

class GpuMatrix final : public Parameter {
 public:
  explicit GpuMatrix(ParameterSpec spec);

  // `parameter` is from the CUDA backend's NewMatrix.
  static const GpuMatrix& Of(const Parameter& parameter) {
    return static_cast<const GpuMatrix&>(parameter);
  }

  // The type in which products with a matrix of `format` are taken.
  static DType ProductType(const Format& format);
  DType product_type() const { return ProductType(spec().format); }

  Encoding encoding() const { return encoding_; }
  MatrixView view() const {
    return ViewOf(borrowed_ != nullptr ? borrowed_ : words_.As<uint32_t>());
  }

  // Before a kernel changes the values in place: counts a write, and queues a
  // copy of any that are borrowed.
  void BeginUpdate(Context& context);

  bool LivesOnDevice() const override { return true; }
  void ReadEncoded(RowRange range, uint32_t* words) const override;

 private:
  absl::Status Store(Context& context, EncodedRows source) override;
  // Values in the GPU's memory that have another layout, or another type, are
  // copied there: to the context's scratch if the caller holds a scope on it.
  absl::Status Adopt(Context& context, const ArrayView& values) override;
  absl::Status AdoptThroughHost(Context& context, const ArrayView& values);

  const Gpu& gpu() const { return *static_cast<const Gpu*>(device()); }
  MatrixView ViewOf(uint32_t* words) const;
  int64_t DeviceWords() const;
  bool HasLayoutOf(const ArrayView& values) const;
  bool decodes_on_host() const { return on_device_ != spec().format; }
  uint32_t* HostRows(RowRange range) const;

  Format on_device_;
  Encoding encoding_;
  AffineLayout affine_;
  Buffer words_;
  uint32_t* borrowed_ = nullptr;
  Buffer host_words_;
};

}  // namespace moe::cuda

#endif  // BACKENDS_CUDA_GPU_MATRIX_H_

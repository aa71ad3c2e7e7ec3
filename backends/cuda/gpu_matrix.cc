#include "backends/cuda/gpu_matrix.h"

#include <cstdint>
#include <utility>

#include "backends/cuda/gpu.h"
#include "moe/base/status.h"
#include "moe/parameters/row_ranges.h"

namespace moe::cuda {
namespace {

constexpr int64_t kWord = sizeof(uint32_t);

}  // namespace

DType GpuMatrix::ProductType(const Format& format) {
  // bf16 would lose three bits of an f16 weight.
  return format.type == Format::Type::kF32 || format.type == Format::Type::kF16
             ? DType::kF32
             : DType::kBF16;
}

MatrixView GpuMatrix::view() const {
  const Format& format = spec().format;
  const BlockGeometry geometry = format.geometry();
  const int64_t coded_cols = RoundUp(spec().cols(), geometry.granule);
  const int64_t padded_cols = RoundUp(coded_cols, kVector);
  return {
      .words = borrowed_ != nullptr ? borrowed_ : words_.As<uint32_t>(),
      .row_words =
          format.RowWords(format.quantized() ? spec().cols() : padded_cols),
      .rows = static_cast<int>(spec().rows()),
      .padded_rows = static_cast<int>(RoundUp(spec().rows(), kVector)),
      .padded_cols = static_cast<int>(padded_cols),
      .coded_cols = static_cast<int>(coded_cols),
      .geometry = geometry,
      .block_words = static_cast<int>(geometry.Words(geometry.block_weights))};
}

void GpuMatrix::UseOwnMemory() {
  if (words_.bytes() == 0) {
    const MatrixView matrix = view();
    Buffer words(
        spec().groups() * matrix.padded_rows * matrix.row_words * kWord,
        device());
    static_cast<const Gpu*>(device())->Clear(words.As<void>(), words.bytes());
    words_ = std::move(words);
  }
  borrowed_ = nullptr;
}

bool GpuMatrix::Borrow(ConstTensor values) {
  const MatrixView matrix = view();
  const Format::Type type =
      values.type == DType::kF32 ? Format::Type::kF32 : Format::Type::kBF16;
  if (spec().format.type != type || matrix.rows != matrix.padded_rows ||
      values.cols != matrix.padded_cols || values.stride != values.cols ||
      !IsAligned(values)) {
    return false;
  }
  borrowed_ = static_cast<uint32_t*>(const_cast<void*>(values.data));
  if (version() == 0) CountWrite();
  return true;
}

void GpuMatrix::ReadEncoded(RowRange range, uint32_t* words) const {
  const Gpu& gpu = *static_cast<const Gpu*>(device());
  const MatrixView matrix = view();
  const int64_t bytes = spec().row_words() * kWord;
  gpu.Wait();
  gpu.CopyRuns(matrix.Row(range.group, range.first), matrix.row_words * kWord,
               words, bytes, bytes, range.count);
}

absl::Status GpuMatrix::Store(Context& context, EncodedRows source) {
  const Gpu& gpu = *static_cast<const Gpu*>(device());
  const int64_t pitch = view().row_words * kWord;
  UseOwnMemory();
  gpu.Wait();
  const MatrixView matrix = view();
  const int64_t bytes = spec().row_words() * kWord;
  const PerWorker<uint32_t> staging(context,
                                    kMostRowsAtOnce * spec().row_words());
  return ForEachRange(context, spec(), [&](RowRange range, int worker) {
    MOE_RETURN_IF_ERROR(source(range, staging[worker].data(), worker));
    gpu.CopyRuns(staging[worker].data(), bytes,
                 matrix.Row(range.group, range.first), pitch, bytes,
                 range.count);
    return absl::OkStatus();
  });
}

}  // namespace moe::cuda

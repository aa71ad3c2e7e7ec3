#include "backends/cuda/gpu_matrix.h"

#include <cstdint>
#include <cstring>
#include <optional>
#include <span>
#include <string_view>
#include <utility>

#include "backends/cuda/kernels/array_copy.h"
#include "moe/base/status.h"
#include "moe/parameters/row_ranges.h"

namespace moe::cuda {
namespace {

constexpr int64_t kWord = sizeof(uint32_t);

std::optional<Encoding> EncodingOf(const Format& format) {
  constexpr std::pair<std::string_view, Encoding> kReadable[] = {
      {"f32", Encoding::kF32},    {"bf16", Encoding::kBF16},
      {"f16", Encoding::kF16},    {"int8", Encoding::kInt8},
      {"int4", Encoding::kInt4},  {"mxfp4", Encoding::kMxfp4},
      {"fp8", Encoding::kFp8},    {"int4_grouped", Encoding::kInt4Grouped},
      {"nvfp4", Encoding::kNvfp4}};
  if (AffineLayout::Of(format)) return Encoding::kAffine;
  for (const auto& [name, encoding] : kReadable) {
    if (name == format.name()) return encoding;
  }
  return std::nullopt;
}

}  // namespace

GpuMatrix::GpuMatrix(ParameterSpec spec)
    : Parameter(std::move(spec)),
      on_device_(EncodingOf(this->spec().format) ? this->spec().format
                                                 : Format::Of(Scalar::kBF16)),
      encoding_(EncodingOf(on_device_).value_or(Encoding::kBF16)),
      affine_(AffineLayout::Of(on_device_).value_or(AffineLayout())) {}

DType GpuMatrix::ProductType(const Format& format) {
  // bf16 would lose three bits of an f16 weight.
  return format.scalar() == Scalar::kF32 || format.scalar() == Scalar::kF16
             ? DType::kF32
             : DType::kBF16;
}

MatrixView GpuMatrix::ViewOf(uint32_t* words) const {
  const BlockGeometry geometry = on_device_.geometry();
  const int64_t coded_cols = RoundUp(spec().cols(), geometry.granule);
  const int64_t padded_cols = RoundUp(coded_cols, kVector);
  return {
      .words = words,
      .row_words = on_device_.RowWords(on_device_.quantized() ? spec().cols()
                                                              : padded_cols),
      .rows = static_cast<int>(spec().rows()),
      .padded_rows = static_cast<int>(RoundUp(spec().rows(), kVector)),
      .padded_cols = static_cast<int>(padded_cols),
      .coded_cols = static_cast<int>(coded_cols),
      .geometry = geometry,
      .block_words = static_cast<int>(geometry.Words(geometry.block_weights)),
      .affine = affine_};
}

int64_t GpuMatrix::DeviceWords() const {
  const MatrixView matrix = view();
  return spec().groups() * matrix.padded_rows * matrix.row_words;
}

uint32_t* GpuMatrix::HostRows(RowRange range) const {
  return host_words_.As<uint32_t>() +
         (range.group * spec().rows() + range.first) * spec().row_words();
}

void GpuMatrix::BeginUpdate(Context& context) {
  if (borrowed_ != nullptr) {
    if (words_.bytes() == 0) words_ = Buffer(DeviceWords() * kWord, device());
    context.stream()->Copy(borrowed_, words_.As<void>(), words_.bytes());
    borrowed_ = nullptr;
  }
  CountWrite();
}

bool GpuMatrix::HasLayoutOf(const ArrayView& values) const {
  const MatrixView matrix = view();
  const int64_t cols = spec().cols();
  return spec().format.scalar() == values.type && !values.interleaved &&
         matrix.rows == matrix.padded_rows && cols == matrix.padded_cols &&
         values.col_stride == 1 && values.row_stride == cols &&
         (spec().groups() == 1 || values.group_stride == matrix.rows * cols) &&
         reinterpret_cast<uintptr_t>(values.data) % sizeof(uint4) == 0;
}

absl::Status GpuMatrix::Adopt(Context& context, const ArrayView& values) {
  if (!gpu().Holds(values.data))
    return Parameter::Adopt(context.host(), values);
  Context& side = context.On(device());
  if (spec().format.quantized()) return AdoptThroughHost(side, values);
  if (HasLayoutOf(values)) {
    // Nothing writes through it: a write ends the loan first.
    borrowed_ = static_cast<uint32_t*>(const_cast<void*>(values.data));
    return absl::OkStatus();
  }
  if (Arena& scratch = side.scratch(); scratch.in_scope()) {
    scratch.set_capturing(side.Capturing());
    borrowed_ = scratch.Allocate<uint32_t>(DeviceWords()).data();
  } else {
    if (words_.bytes() == 0) words_ = Buffer(DeviceWords() * kWord, device());
    borrowed_ = nullptr;
  }
  CopyToMatrix(side, values, *this);
  return absl::OkStatus();
}

// Only the host can round to a quantised format.
absl::Status GpuMatrix::AdoptThroughHost(Context& context,
                                         const ArrayView& values) {
  const bool narrow = values.type == Scalar::kBF16;
  const DType type = narrow ? DType::kBF16 : DType::kF32;
  const int64_t rows = spec().rows();
  const int64_t cols = spec().cols();
  const int64_t group_bytes = rows * cols * SizeOf(type);
  const Buffer all(spec().groups() * group_bytes);
  const Arena::Scope scope(context.scratch());
  const Tensor staged = context.scratch().AllocateTensor(type, rows, cols);
  for (int64_t group = 0; group < spec().groups(); ++group) {
    ArrayView one = values;
    one.data = values.At(group, 0, 0);
    gpu().ReadArray(context, one, spec(), staged);
    context.stream()->Copy(
        staged, {all.As<char>() + group * group_bytes, type, rows, cols, cols});
  }
  return Parameter::Adopt(
      context.host(), {all.As<void>(), narrow ? Scalar::kBF16 : Scalar::kF32,
                       rows * cols, cols});
}

void GpuMatrix::ReadEncoded(RowRange range, uint32_t* words) const {
  const int64_t bytes = spec().row_words() * kWord;
  if (decodes_on_host()) {
    // A source that reads its own range passes this very memory.
    std::memmove(words, HostRows(range), range.count * bytes);
    return;
  }
  const MatrixView matrix = view();
  gpu().Wait();
  gpu().CopyRuns(matrix.Row(range.group, range.first), matrix.row_words * kWord,
                 words, bytes, bytes, range.count);
}

absl::Status GpuMatrix::Store(Context& context, EncodedRows source) {
  if (words_.bytes() == 0) {
    Buffer words(DeviceWords() * kWord, device());
    gpu().Wait();  // For whoever last had the memory from its lender.
    gpu().Clear(words.As<void>(), words.bytes());
    words_ = std::move(words);
  }
  if (decodes_on_host() && host_words_.bytes() == 0)
    host_words_ = Buffer(spec().bytes());
  gpu().Wait();
  const MatrixView own = ViewOf(words_.As<uint32_t>());
  const int64_t cols = spec().cols();
  const int64_t row_words = on_device_.RowWords(cols);
  const PerWorker<uint32_t> staging(context, kMostRowsAtOnce * row_words);
  const PerWorker<float> decoded(context, decodes_on_host() ? cols : 0);
  const auto store = [&](RowRange range, int worker) {
    uint32_t* const rows = staging[worker].data();
    MOE_RETURN_IF_ERROR(
        source(range, decodes_on_host() ? HostRows(range) : rows, worker));
    for (int64_t i = 0; decodes_on_host() && i < range.count; ++i) {
      spec().format.Decode(HostRows({range.group, range.first + i, 1}),
                           decoded[worker]);
      on_device_.Encode(decoded[worker], rows + i * row_words);
    }
    gpu().CopyRuns(rows, row_words * kWord, own.Row(range.group, range.first),
                   own.row_words * kWord, row_words * kWord, range.count);
    return absl::OkStatus();
  };
  const absl::Status status = ForEachRange(context, spec(), store);
  borrowed_ = nullptr;  // Not before: the source may read the old rows.
  return status;
}

}  // namespace moe::cuda

#include <algorithm>
#include <cstdint>
#include <span>

#include "moe/base/status.h"
#include "moe/device/adamw_kernel.h"
#include "moe/device/host_kernels.h"
#include "moe/parameters/row_ranges.h"
#include "moe/simd/rows.h"

namespace moe {
namespace {

// Kernels fail as a device does.
void ThrowIfError(const absl::Status& status) {
  if (!status.ok()) throw DeviceFailure(status);
}

int64_t FirstValue(const ParameterSpec& spec, RowRange range) {
  return (range.group * spec.rows() + range.first) * spec.cols();
}

}  // namespace

void HostKernels::Widen(Context& context, const Parameter& parameter,
                        float* values) const {
  const ParameterSpec& spec = parameter.spec();
  ThrowIfError(ForEachRange(context, spec, [&](RowRange range, int /*worker*/) {
    parameter.ReadFloats(range, values + FirstValue(spec, range));
    return absl::OkStatus();
  }));
}

void HostKernels::StepAdamW(Context& context, const AdamWStep& step,
                            const AdamWArrays& arrays,
                            Parameter& parameter) const {
  const ParameterSpec& spec = parameter.spec();
  const bool has_master = arrays.weights != nullptr;
  const auto update = [&](RowRange range, DType type, void* rows) {
    const int64_t first = FirstValue(spec, range);
    // Reading back the rows that are about to be written is as fast as keeping
    // a second copy of them.
    if (!has_master) parameter.ReadEncoded(range, static_cast<uint32_t*>(rows));
    float* weights =
        has_master ? arrays.weights + first : static_cast<float*>(rows);
    ApplyAdamW(step,
               {arrays.gradient + first, weights, arrays.first_moment + first,
                arrays.second_moment + first},
               range.count * spec.cols(), type, rows);
    return absl::OkStatus();
  };
  // Rows of bf16 with no padding are stored by the update's own loop, as are
  // rows of f32. The others are encoded from f32 while they are in cache.
  if (spec.format.scalar() == Scalar::kBF16 && spec.cols() % 2 == 0) {
    ThrowIfError(parameter.WriteEncoded(
        context, [&](RowRange range, uint32_t* words, int /*worker*/) {
          return update(range, DType::kBF16, words);
        }));
  } else {
    ThrowIfError(parameter.WriteFloats(
        context, [&](RowRange range, float* values, int /*worker*/) {
          return update(range, DType::kF32, values);
        }));
  }
}

// In blocks of a fixed size, so that the threads cannot change a sum.
void HostKernels::SumSquares(Context& context, std::span<const float> values,
                             std::span<double> sums) const {
  const int64_t size = std::ssize(values);
  const int64_t count = std::ssize(sums);
  context.ForRanges(
      count, kSquaresPerSum, [&](int64_t begin, int64_t end, int /*worker*/) {
        for (int64_t i = begin; i < end; ++i) {
          sums[i] = 0;
          for (int64_t first = i * kSquaresPerSum; first < size;
               first += count * kSquaresPerSum) {
            const std::span<const float> block =
                values.subspan(first, std::min(kSquaresPerSum, size - first));
            sums[i] += Dot(DType::kF32, block.data(), block);
          }
        }
      });
}

}  // namespace moe

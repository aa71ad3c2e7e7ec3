// Stands in for CUTLASS on the emulated GPU: plain loops over the same
// descriptions, which insist on its rules.

#include <cstdint>
#include <span>
#include <vector>

#include "backends/cuda/gemm.h"
#include "backends/cuda/gpu.h"
#include "cuda_runtime.h"
#include "moe/simd/rows.h"

namespace moe::cuda {
namespace {

using emulator::Require;

void RequireAligned(ConstTensor matrix) {
  Require(emulator::IsDeviceAddress(matrix.data),
          "a GEMM's matrix is in main memory");
  Require(reinterpret_cast<uintptr_t>(matrix.data) % 16 == 0 &&
              matrix.cols % 8 == 0 && matrix.stride % 8 == 0 &&
              matrix.stride >= matrix.cols,
          "a GEMM's matrix is not aligned");
}

float ValueAt(ConstTensor matrix, int64_t row, int64_t col) {
  return matrix.type == DType::kF32
             ? matrix.Row(row)[col]
             : hwy::F32FromBF16(
                   *static_cast<const BFloat16*>(matrix.At(row, col)));
}

// As `count` rows of `length`. It is stored that way, or else transposed.
std::vector<float> Read(const void* data, DType type, int64_t stride,
                        int64_t count, int64_t length, bool transposed) {
  const ConstTensor matrix(data, type, transposed ? length : count,
                           transposed ? count : length, stride);
  RequireAligned(matrix);
  std::vector<float> values(count * length);
  for (int64_t i = 0; i < count; ++i) {
    for (int64_t j = 0; j < length; ++j) {
      values[i * length + j] =
          transposed ? ValueAt(matrix, j, i) : ValueAt(matrix, i, j);
    }
  }
  return values;
}

void RunGroup(const GroupedGemm& gemm, int group) {
  const auto [m, n, k] = gemm.sizes[group];
  if (m == 0) return;
  Require(m > 0 && n > 0 && k > 0, "a GEMM has an empty side");
  const bool of_weights = IsWeightGradient(gemm.product);
  const bool in_f32 = HasF32Result(gemm.product);
  Require(gemm.product == Product::kWeightGradient || !gemm.accumulates,
          "only an f32 weight gradient accumulates");
  const std::vector<float> a =
      Read(gemm.a[group], gemm.type, gemm.a_strides[group], m, k, of_weights);
  const std::vector<float> b =
      Read(gemm.b[group], gemm.type, gemm.b_strides[group], n, k,
           !IsForward(gemm.product));
  const Tensor d(gemm.d[group], in_f32 ? DType::kF32 : gemm.type, m, n,
                 gemm.d_strides[group]);
  RequireAligned(d);
  for (int64_t i = 0; i < m; ++i) {
    for (int64_t j = 0; j < n; ++j) {
      const float sum =
          Dot(DType::kF32, &a[i * k], std::span(b).subspan(j * k, k));
      if (d.type == DType::kF32) {
        d.Row(i)[j] = gemm.accumulates ? d.Row(i)[j] + sum : sum;
      } else {
        *static_cast<BFloat16*>(d.At(i, j)) = hwy::BF16FromF32(sum);
      }
    }
  }
}

}  // namespace

void RunGemm(Context& context, const GroupedGemm& gemm) {
  emulator::Enqueue(StreamOf(context), [gemm] {
    for (int group = 0; group < gemm.groups; ++group) RunGroup(gemm, group);
  });
}

}  // namespace moe::cuda

#include "backends/cuda/kernels/dequantize.h"

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "backends/cuda/kernels/launch.h"
#include "backends/cuda/kernels/weight_readers.h"
#include "moe/simd/quantize.h"

namespace moe::cuda {
namespace {

constexpr int kBlock = kLongestRotation;

template <typename Reader>
void Decode(Context& context, const MatrixView matrix, Tensor to) {
  const Rows floats(to);
  ForEachVector(
      context, to.rows, to.cols, [=] __device__(int64_t row, int col) {
        floats.Store(row, col, Reader::Load(matrix, matrix.Row(0, row), col));
      });
}

// A block of `count` values is rotated in pieces: the powers of two that make
// up `count`, largest first. Returns the length of the piece that holds
// `index`.
__device__ int PieceAt(int index, int count) {
  return 1 << (31 - __clz(index ^ count));
}

__device__ Vector SignsAt(int index, int count) {
  const int first = index % PieceAt(index, count);
  Vector signs;
  MOE_UNROLL
  for (int i = 0; i < kVector; ++i) signs[i] = RotationSign(first + i);
  return signs;
}

// For a whole warp: the Hadamard transform of each piece, not yet scaled.
__device__ void Butterflies(float* values, int count) {
  for (int distance = 1; 2 * distance <= count; distance *= 2) {
    __syncwarp();
    for (int pair = Lane(); pair < count / 2; pair += kWarp) {
      const int i = 2 * pair - (pair & (distance - 1));
      if (distance >= PieceAt(i, count)) continue;
      const float sum = values[i] + values[i + distance];
      values[i + distance] = values[i] - values[i + distance];
      values[i] = sum;
    }
  }
  __syncwarp();
}

}  // namespace

void WithFloats(Context& context, const Plan& plan, const GpuMatrix& matrix,
                absl::FunctionRef<void(const Plan&, ConstTensor)> body) {
  // Their tiles are about enough to fill a GPU.
  constexpr int64_t kGroupsAtOnce = 16;
  const MatrixView view = matrix.view();
  const Encoding encoding = matrix.encoding();
  const int64_t groups = plan.groups();
  if (encoding == Encoding::kF32 || encoding == Encoding::kBF16) {
    return body(plan,
                {view.words, matrix.product_type(), groups * view.padded_rows,
                 view.padded_cols, view.padded_cols});
  }
  const Arena::Scope scope(context.scratch());
  Tensor floats = context.scratch().AllocateTensor(
      matrix.product_type(), std::min(groups, kGroupsAtOnce) * view.padded_rows,
      view.padded_cols);
  for (int64_t first = 0; first < groups; first += kGroupsAtOnce) {
    const int64_t count = std::min(groups - first, kGroupsAtOnce);
    MatrixView part = view;
    part.words = view.Row(first, 0);
    floats.rows = count * view.padded_rows;
    WithReader(encoding, [&]<typename Reader>(Reader) {
      Decode<Reader>(context, part, floats);
    });
    body(count == groups ? plan : plan.Groups(first, count), floats);
  }
}

void RotateRows(Context& context, Rotation rotation, ConstTensor from,
                Tensor to) {
  const Rows source(from);
  const Rows target(to);
  const int64_t blocks = CeilDiv(to.cols, kBlock);
  const bool back = rotation == Rotation::kBack;
  const auto rotate = [=] __device__(int64_t task) {
    const int64_t row = task / blocks;
    const int first = static_cast<int>(task % blocks) * kBlock;
    const int count =
        target.cols() - first < kBlock ? target.cols() - first : kBlock;
    float* values = WarpMemory(kBlock);
    auto* vectors = reinterpret_cast<Vector*>(values);
    ForLanesVectors(count, [&](int i) {
      const Vector v = source.Load(row, first + i);
      vectors[i / kVector] = back ? v : v * SignsAt(i, count);
    });
    Butterflies(values, count);
    ForLanesVectors(count, [&](int i) {
      const Vector v = vectors[i / kVector] *
                       (1 / std::sqrt(static_cast<float>(PieceAt(i, count))));
      target.Store(row, first + i, back ? v * SignsAt(i, count) : v);
    });
  };
  ForEachRow(context, to.rows * blocks, rotate, kBlock);
}

}  // namespace moe::cuda

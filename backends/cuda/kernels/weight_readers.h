// For each weight format, how a kernel gets a vector of a row. The values of a
// rotated format stay rotated: the other side of the product is rotated to
// match. The float formats can be written too.

#ifndef BACKENDS_CUDA_KERNELS_WEIGHT_READERS_H_
#define BACKENDS_CUDA_KERNELS_WEIGHT_READERS_H_

#include <cmath>
#include <cstdint>

#include "backends/cuda/gpu_matrix.h"
#include "backends/cuda/kernels/strip_readers.h"
#include "backends/cuda/kernels/vectors.h"
#include "cuda_fp16.h"
#include "moe/formats/affine_layout.h"
#include "moe/formats/block_layout.h"
#include "moe/formats/nvfp4_layout.h"

namespace moe::cuda {

// Each has Load(matrix, row, col), where `row` is from matrix.Row() and `col`
// is a multiple of kVector below the padded columns.

struct F32Reader {
  static constexpr DType kProductType = DType::kF32;

  __device__ static Vector Load(const MatrixView& /*matrix*/,
                                const uint32_t* row, int col) {
    const float4 a = reinterpret_cast<const float4*>(row + col)[0];
    const float4 b = reinterpret_cast<const float4*>(row + col)[1];
    return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
  }
  __device__ static void Store(uint32_t* row, int col, const Vector& v) {
    reinterpret_cast<float4*>(row + col)[0] = {v[0], v[1], v[2], v[3]};
    reinterpret_cast<float4*>(row + col)[1] = {v[4], v[5], v[6], v[7]};
  }
};

struct BF16Reader {
  static constexpr DType kProductType = DType::kBF16;

  __device__ static uint4 LoadPacked(const MatrixView& /*matrix*/,
                                     const uint32_t* row, int col) {
    return *reinterpret_cast<const uint4*>(row + col / 2);
  }
  __device__ static Vector Load(const MatrixView& matrix, const uint32_t* row,
                                int col) {
    return Unpack(LoadPacked(matrix, row, col));
  }
  __device__ static void Store(uint32_t* row, int col, const Vector& v) {
    *reinterpret_cast<uint4*>(row + col / 2) = Pack(v);
  }
};

struct F16Reader {
  static constexpr DType kProductType = DType::kF32;

  __device__ static Vector Load(const MatrixView& matrix, const uint32_t* row,
                                int col) {
    const uint4 v = BF16Reader::LoadPacked(matrix, row, col);
    return {{Widen(v.x), Widen(v.x >> 16), Widen(v.y), Widen(v.y >> 16),
             Widen(v.z), Widen(v.z >> 16), Widen(v.w), Widen(v.w >> 16)}};
  }
  __device__ static void Store(uint32_t* row, int col, const Vector& v) {
    *reinterpret_cast<uint4*>(row + col / 2) = {
        Narrow(v[0], v[1]), Narrow(v[2], v[3]), Narrow(v[4], v[5]),
        Narrow(v[6], v[7])};
  }

  __device__ static float Widen(uint32_t bits) {
    return __half2float(__ushort_as_half(static_cast<uint16_t>(bits)));
  }

 private:
  __device__ static uint32_t Narrow(float low, float high) {
    return __half_as_ushort(__float2half_rn(low)) |
           uint32_t{__half_as_ushort(__float2half_rn(high))} << 16;
  }
};

template <typename StripType>
struct StripReader {
  using Strip = StripType;
  static constexpr DType kProductType = DType::kBF16;

  __device__ static Vector Load(const MatrixView& matrix, const uint32_t* row,
                                int col) {
    const Strip strip(matrix, row, col);
    return Unpack(strip.Decode(strip.Fetch(0), col % kStrip)) * strip.factor();
  }
};

template <typename Reader>
inline constexpr bool kReadsStrips = requires { typename Reader::Strip; };

// Fp8Layout with no branch. The code's bits, put in a float's place, are off by
// the difference of the exponents' biases, even if they are subnormal.
struct Fp8ByShifts : OneScale {
  __device__ static float Code(Block block, int i) {
    constexpr CodeOrder kOrder = kFp8Order;
    const auto on_top = static_cast<int32_t>(
        kOrder.ToPublished(block.codes[i / 4]) << (24 - 8 * (i % 4)));
    const float factor = (~on_top & 0x7F000000) == 0 ? NAN : 0x1p120F;
    return __uint_as_float(on_top >> 4 & 0x87F00000) * factor;
  }
};

// For a reader that decodes to floats, which are then rounded to bf16.
template <typename Reader>
struct RoundingReader {
  static constexpr DType kProductType = DType::kBF16;

  __device__ static uint4 LoadPacked(const MatrixView& matrix,
                                     const uint32_t* row, int col) {
    return Pack(Reader::Load(matrix, row, col));
  }
};

// For a format whose block is a scale and then any number of whole vectors. A
// word holds `kRun` weights, and is the format's granule.
template <typename Layout, int kRun>
struct GroupReader : RoundingReader<GroupReader<Layout, kRun>> {
  __device__ static Vector Load(const MatrixView& matrix, const uint32_t* row,
                                int col) {
    const auto length = static_cast<unsigned>(matrix.geometry.block_weights);
    const unsigned index = static_cast<unsigned>(col) / length;
    const uint32_t* block = row + index * matrix.block_words;
    const uint32_t* codes = block + 1 + (col - index * length) / kRun;
    Vector v;
    MOE_UNROLL
    for (int i = 0; i < kVector; i += kRun) {
      if (i > 0 && col + i >= matrix.coded_cols) continue;
      // As a block of its own, so that the word is read once.
      const uint32_t word = codes[i / kRun];
      DecodeRun<Layout, kRun>({}, {block, nullptr, &word}, 0, v.values + i);
    }
    return v;
  }
};

static_assert(AffineLayout::kRun == kVector && Nvfp4Layout::kRun == kVector);

struct AffineReader : RoundingReader<AffineReader> {
  __device__ static Vector Load(const MatrixView& matrix, const uint32_t* row,
                                int col) {
    const auto length = static_cast<unsigned>(matrix.geometry.block_weights);
    const unsigned index = static_cast<unsigned>(col) / length;
    const uint32_t* block = row + index * matrix.block_words;
    Vector v;
    matrix.affine.DecodeRun({block, nullptr, block + 1}, col - index * length,
                            v.values);
    return v;
  }
};

struct Nvfp4Reader : RoundingReader<Nvfp4Reader> {
  __device__ static Vector Load(const MatrixView& matrix, const uint32_t* row,
                                int col) {
    constexpr BlockGeometry kGeometry = Nvfp4Layout::kGeometry;
    constexpr unsigned kLength = kGeometry.block_weights;
    const unsigned index = static_cast<unsigned>(col) / kLength;
    const unsigned left = matrix.coded_cols - index * kLength;
    Vector v;
    Nvfp4Layout::DecodeRun(PartsOf(kGeometry, left < kLength ? left : kLength,
                                   row + index * matrix.block_words),
                           col - index * kLength, v.values);
    return v;
  }
};

// Calls body(reader) for f32, bf16 or f16.
template <typename Body>
void WithFloatReader(Encoding encoding, const Body& body) {
  if (encoding == Encoding::kF32) return body(F32Reader());
  if (encoding == Encoding::kBF16) return body(BF16Reader());
  body(F16Reader());
}

// The same for any format.
template <typename Body>
void WithReader(Encoding encoding, const Body& body) {
  switch (encoding) {
    case Encoding::kInt8:  // NOLINT(bugprone-branch-clone): types differ.
      return body(StripReader<Int8Strip>());
    case Encoding::kInt4:
      return body(StripReader<Int4Strip>());
    case Encoding::kMxfp4:
      return body(StripReader<Mxfp4Strip>());
    case Encoding::kFp8:
      return body(GroupReader<Fp8ByShifts, 4>());
    case Encoding::kInt4Grouped:
      return body(GroupReader<Int4GroupedLayout, kVector>());
    case Encoding::kNvfp4:
      return body(Nvfp4Reader());
    case Encoding::kAffine:
      return body(AffineReader());
    case Encoding::kF32:
    case Encoding::kBF16:
    case Encoding::kF16:
      return WithFloatReader(encoding, body);
  }
}

}  // namespace moe::cuda

#endif  // BACKENDS_CUDA_KERNELS_WEIGHT_READERS_H_

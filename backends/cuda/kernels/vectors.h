// How kernels read and write tensors: eight values at a time, as floats. Rows
// that allow it take 16-byte loads and stores; any others work too, value by
// value.

#ifndef BACKENDS_CUDA_KERNELS_VECTORS_H_
#define BACKENDS_CUDA_KERNELS_VECTORS_H_

#include <cstdint>
#include <cstring>

#include "backends/cuda/layout.h"
#include "cuda_bf16.h"
#include "cuda_runtime.h"
#include "moe/base/tensor.h"

namespace moe::cuda {

// An array stays in registers only if every loop over it is unrolled.
#ifdef __CUDACC__
#define MOE_UNROLL _Pragma("unroll")
#else
#define MOE_UNROLL
#endif

struct Vector {
  __device__ float& operator[](int i) { return values[i]; }
  __device__ float operator[](int i) const { return values[i]; }

  // this += factor * other
  __device__ void AddScaled(float factor, const Vector& other) {
    MOE_UNROLL
    for (int i = 0; i < kVector; ++i) values[i] += factor * other[i];
  }

  __device__ Vector operator*(float factor) const {
    Vector product;
    MOE_UNROLL
    for (int i = 0; i < kVector; ++i) product[i] = values[i] * factor;
    return product;
  }

  __device__ Vector operator*(const Vector& other) const {
    Vector product;
    MOE_UNROLL
    for (int i = 0; i < kVector; ++i) product[i] = values[i] * other[i];
    return product;
  }

  __device__ float Dot(const Vector& other) const {
    float sum = 0;
    MOE_UNROLL
    for (int i = 0; i < kVector; ++i) sum += values[i] * other[i];
    return sum;
  }

  float values[kVector] = {};
};

// Rounds to bf16. The first value is in the low half.
__device__ inline uint32_t PackPair(float first, float second) {
  const __nv_bfloat162 pair = __floats2bfloat162_rn(first, second);
  uint32_t word = 0;
  memcpy(&word, &pair, sizeof word);
  return word;
}
__device__ inline float LowHalf(uint32_t word) {
  return __uint_as_float(word << 16);
}
__device__ inline float HighHalf(uint32_t word) {
  return __uint_as_float(word & 0xFFFF0000U);
}

__device__ inline uint4 Pack(const Vector& v) {
  return {PackPair(v[0], v[1]), PackPair(v[2], v[3]), PackPair(v[4], v[5]),
          PackPair(v[6], v[7])};
}
__device__ inline Vector Unpack(uint4 v) {
  return {{LowHalf(v.x), HighHalf(v.x), LowHalf(v.y), HighHalf(v.y),
           LowHalf(v.z), HighHalf(v.z), LowHalf(v.w), HighHalf(v.w)}};
}

// A tensor, for a kernel. Columns past its end read as zero and are not
// written.
class Rows {
 public:
  // A vector as it lies in memory. Fetching several before widening any keeps
  // their loads in flight together.
  struct Raw {
    uint4 first = {};
    uint4 second = {};
  };

  explicit Rows(ConstTensor tensor)
      : data_(static_cast<char*>(const_cast<void*>(tensor.data))),
        pitch_(tensor.stride * SizeOf(tensor.type)),
        cols_(static_cast<int>(tensor.cols)),
        f32_(tensor.type == DType::kF32),
        aligned_(IsAligned(tensor)) {}

  __device__ int cols() const { return cols_; }
  __device__ bool present() const { return cols_ > 0; }

  // `col` is a multiple of kVector, here and in the other calls on vectors.
  __device__ Raw Fetch(int64_t row, int col) const {
    Raw raw;
    if (!IsWhole(col)) return FetchOneByOne(row, col);
    const auto* words = reinterpret_cast<const uint4*>(At(row, col));
    raw.first = words[0];
    if (f32_) raw.second = words[1];
    return raw;
  }

  __device__ Vector Widen(const Raw& raw) const {
    if (!f32_) return Unpack(raw.first);
    return {{__uint_as_float(raw.first.x), __uint_as_float(raw.first.y),
             __uint_as_float(raw.first.z), __uint_as_float(raw.first.w),
             __uint_as_float(raw.second.x), __uint_as_float(raw.second.y),
             __uint_as_float(raw.second.z), __uint_as_float(raw.second.w)}};
  }

  __device__ Vector Load(int64_t row, int col) const {
    return Widen(Fetch(row, col));
  }

  __device__ void Store(int64_t row, int col, const Vector& v) const {
    if (!IsWhole(col)) {
      MOE_UNROLL
      for (int i = 0; i < kVector; ++i) StoreOne(row, col + i, v[i]);
    } else if (f32_) {
      auto* floats = reinterpret_cast<float4*>(At(row, col));
      floats[0] = {v[0], v[1], v[2], v[3]};
      floats[1] = {v[4], v[5], v[6], v[7]};
    } else {
      *reinterpret_cast<uint4*>(At(row, col)) = Pack(v);
    }
  }

  __device__ float LoadOne(int64_t row, int col) const {
    if (col >= cols_) return 0;
    return f32_ ? *reinterpret_cast<const float*>(At(row, col))
                : LowHalf(*reinterpret_cast<const uint16_t*>(At(row, col)));
  }

  __device__ void StoreOne(int64_t row, int col, float value) const {
    if (col >= cols_) return;
    if (f32_) {
      *reinterpret_cast<float*>(At(row, col)) = value;
    } else {
      *reinterpret_cast<uint16_t*>(At(row, col)) =
          static_cast<uint16_t>(PackPair(value, 0));
    }
  }

  __device__ char* At(int64_t row, int col) const {
    return data_ + row * pitch_ + (static_cast<int64_t>(col) << (f32_ ? 2 : 1));
  }

 private:
  __device__ bool IsWhole(int col) const {
    return aligned_ && col + kVector <= cols_;
  }

  __device__ Raw FetchOneByOne(int64_t row, int col) const {
    uint32_t b[kVector] = {};
    MOE_UNROLL
    for (int i = 0; i < kVector; ++i) {
      if (col + i >= cols_) continue;
      const char* value = At(row, col + i);
      b[i] = f32_ ? *reinterpret_cast<const uint32_t*>(value)
                  : *reinterpret_cast<const uint16_t*>(value);
    }
    if (f32_) return {{b[0], b[1], b[2], b[3]}, {b[4], b[5], b[6], b[7]}};
    return {{b[0] | b[1] << 16, b[2] | b[3] << 16, b[4] | b[5] << 16,
             b[6] | b[7] << 16}};
  }

  char* data_;
  int64_t pitch_;
  int cols_;
  bool f32_;
  bool aligned_;
};

}  // namespace moe::cuda

#endif  // BACKENDS_CUDA_KERNELS_VECTORS_H_

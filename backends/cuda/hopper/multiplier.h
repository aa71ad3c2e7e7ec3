// A warpgroup's sums for half a tile, on the tensor cores.

#ifndef BACKENDS_CUDA_HOPPER_MULTIPLIER_H_
#define BACKENDS_CUDA_HOPPER_MULTIPLIER_H_

#include <cstdint>
#include <utility>

#include "backends/cuda/hopper/pipeline.h"
#include "cute/arch/copy_sm90.hpp"
#include "cute/arch/mma_sm90.hpp"

namespace moe::cuda::hopper {

template <Product kProduct>
class Sums {
 public:
  // Adds one step, of which `depth` is not padding. The first overwrites.
  __device__ __forceinline__ void Add(const Slab& a, const Slab& b, int depth,
                                      bool first) {
    const uint64_t left = Describe<kMajorA>(a);
    const uint64_t right = Describe<kMajorB>(b);
    if (depth > kSide - kDepth) return AddRun<kSide>(left, right, first);
#pragma unroll 1
    for (int k = 0; k < max(depth, 1); k += kDepth) {
      AddRun<kDepth>(left + Offset<kMajorA>(k), right + Offset<kMajorB>(k),
                     first && k == 0);
    }
  }

  // Rounds them to bf16.
  __device__ __forceinline__ void Store(HalfTile& result) const {
    const int row = WarpInRole() * kWarpRows + Lane() % kWarpRows;
    MOE_UNROLL
    for (int i = 0; i < kCount; i += 8) {
      const auto pair = [&](int j) {
        return PackPair(sums_[i + 2 * j], sums_[i + 2 * j + 1]);
      };
      cute::SM90_U32x4_STSM_N::copy(
          pair(0), pair(1), pair(2), pair(3),
          reinterpret_cast<cute::uint128_t&>(
              result.At(row, i / 4 + Lane() / kWarpRows)));
    }
  }

  // Calls body(row, col, pair) for each two neighbours that this thread has.
  template <typename Body>
  __device__ __forceinline__ void ForEachPair(const Body& body) const {
    MOE_UNROLL
    for (int i = 0; i < kCount; i += 2) {
      body(WarpInRole() * kWarpRows + Lane() / 4 + i % 4 * 4,
           i / 4 * kVector + Lane() % 4 * 2, float2{sums_[i], sums_[i + 1]});
    }
  }

 private:
  using Major = cute::SM90::GMMA::Major;
  using Scale = cute::SM90::GMMA::ScaleOut;

  static constexpr int kCount = kSide * kTileCols / kRoleThreads;
  static constexpr int kDepth = 16;  // Of an instruction.
  // Whether k runs along a slab's rows, or down them.
  static constexpr Major kMajorA =
      kProduct == Product::kWeightGradient ? Major::MN : Major::K;
  static constexpr Major kMajorB =
      kProduct == Product::kForward ? Major::K : Major::MN;

  // Addresses and distances in a descriptor count vectors.
  template <Major kMajor>
  __device__ static uint64_t Describe(const Slab& slab) {
    cute::GmmaDescriptor descriptor;
    auto& fields = descriptor.bitfield;
    fields.layout_type_ =
        static_cast<uint8_t>(cute::SM90::GMMA::LayoutType::B128);
    fields.stride_byte_offset_ = 8 * Slab::kVectors;
    fields.leading_byte_offset_ =
        kMajor == Major::K ? 1 : kSide * Slab::kVectors;
    constexpr uint32_t kAddressBits = (1 << 14) - 1;
    return descriptor.desc_ |
           (cute::cast_smem_ptr_to_uint(&slab) / sizeof(uint4) & kAddressBits);
  }
  template <Major kMajor>
  __device__ static int Offset(int k) {
    return kMajor == Major::K ? k / kVector : k * Slab::kVectors;
  }

  // A branch among its instructions would make each wait for the one before.
  template <int kLength>
  __device__ __forceinline__ void AddRun(uint64_t a, uint64_t b, bool first) {
    Pin();
    cute::warpgroup_arrive();
    MOE_UNROLL
    for (int k = 0; k < kLength; k += kDepth) {
      Multiply(a + Offset<kMajorA>(k), b + Offset<kMajorB>(k),
               first && k == 0 ? Scale::Zero : Scale::One,
               std::make_index_sequence<kCount / 2>());
    }
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<0>();
    Pin();
  }

  template <size_t... kIndices>
  __device__ __forceinline__ void Multiply(uint64_t a, uint64_t b, Scale scale,
                                           std::index_sequence<kIndices...>) {
    // The instruction for all four slabs needs more registers than each of four
    // warpgroups can start with.
    using Mma =
        cute::SM90::GMMA::MMA_64x128x16_F32BF16BF16_SS<kMajorA, kMajorB>;
    Mma::fma(a, b, sums_[kIndices]..., scale);
    Mma::fma(a, b + 2 * kSide * Slab::kVectors, sums_[kCount / 2 + kIndices]...,
             scale);
  }

  // The compiler does not know when the tensor cores write the registers.
  __device__ __forceinline__ void Pin() {
    MOE_UNROLL
    for (float& sum : sums_) cute::warpgroup_fence_operand(sum);
  }

  float sums_[kCount] = {};
};

}  // namespace moe::cuda::hopper

#endif  // BACKENDS_CUDA_HOPPER_MULTIPLIER_H_

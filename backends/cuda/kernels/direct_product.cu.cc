// A block takes 16 rows of one group's weights, and the group's inputs 8 at a
// time. Its warps divide the columns. In a warp, each four lanes read two of
// the rows straight from memory, 16 bytes a lane.

#include "backends/cuda/kernels/direct_product.h"

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "backends/cuda/kernels/launch.h"
#include "backends/cuda/kernels/plan_view.h"
#include "backends/cuda/kernels/weight_readers.h"
#include "cute/arch/mma_sm80.hpp"
#include "moe/math/scalar.h"

namespace moe::cuda {
namespace {

constexpr int kInputs = 8;  // Of a tile,
constexpr int kPairs = 8;   // and its pairs of weight rows.
constexpr int kQuad = kWarp / kPairs;
constexpr int kStep =
    kQuad * kVector;  // The columns that a warp loads at once.
constexpr int kTileSums = kInputs * kPairs * 2;

// The least for a multiprocessor, which leaves a thread 128 registers.
[[maybe_unused]] constexpr int kResidentWarps = 16;

struct Job {
  // A pair is a gate and its up row, or else two rows 8 apart.
  __device__ int LowRow(int pair) const {
    return static_cast<int>(blockIdx.x) * kPairs * (gated ? 1 : 2) + pair;
  }
  __device__ int HighRow(int pair) const {
    return LowRow(pair) + (gated ? matrix.rows / 2 : kPairs);
  }
  // Past the end, any row will do: its result is not stored.
  __device__ const uint32_t* Weights(int group, int row) const {
    return matrix.Row(group, row < matrix.rows ? row : 0);
  }

  PlanView plan;
  Rows x;
  By by;
  MatrixView matrix;
  const float* bias;
  Rows addend;
  Activation activation;
  bool gated;
  Rows hidden;
  Rows pre;
};

// What one lane multiplies.
struct Share {
  const uint32_t* low;
  const uint32_t* high;
  int64_t first_row;  // Of the plan.
  int inputs;
  int first_col;  // Of the warp.
  int end_col;
};

__device__ int SumIndex(int input, int pair, int half) {
  return (input * kPairs + pair) * 2 + half;
}

// On tensor cores, with the weights as the MMA's wide side. The instruction
// wants a lane's columns in another order than memory has them, but the inputs
// are read in the same order, so the sums are the same.
template <typename Reader>
struct TensorCoreTile {
  static constexpr int kWarps = 4;

  __device__ static void Multiply(const Job& job, const Share& share,
                                  float* sums) {
    // Decoding takes the registers that more loads would need.
    constexpr int kInFlight = std::is_same_v<Reader, BF16Reader> ? 6 : 2;
    using Mma = cute::SM80_16x8x16_F32BF16BF16F32_TN;
    const int pair = Lane() / kQuad;
    const int part = Lane() % kQuad;
    const int64_t input = job.plan.Index(
        share.first_row + (pair < share.inputs ? pair : 0), job.by);
    float d[4] = {};
    for (int first = share.first_col; first < share.end_col;
         first += kInFlight * kStep) {
      uint4 low[kInFlight] = {};
      uint4 high[kInFlight] = {};
      uint4 x[kInFlight] = {};
      MOE_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const int col = first + i * kStep + part * kVector;
        if (col >= share.end_col) continue;
        low[i] = Reader::LoadPacked(job.matrix, share.low, col);
        high[i] = Reader::LoadPacked(job.matrix, share.high, col);
        x[i] = *reinterpret_cast<const uint4*>(job.x.At(input, col));
      }
      __syncwarp();
      MOE_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        Mma::fma(d[0], d[1], d[2], d[3], low[i].x, high[i].x, low[i].y,
                 high[i].y, x[i].x, x[i].y, d[0], d[1], d[2], d[3]);
        Mma::fma(d[0], d[1], d[2], d[3], low[i].z, high[i].z, low[i].w,
                 high[i].w, x[i].z, x[i].w, d[0], d[1], d[2], d[3]);
      }
    }
    MOE_UNROLL
    for (int i = 0; i < 4; ++i)
      sums[SumIndex(2 * part + i % 2, pair, i / 2)] = d[i];
  }
};

// In f32. Routers take this way, and have too few rows to fill a GPU with four
// warps for each tile.
template <typename Reader>
struct FloatTile {
  static constexpr int kWarps = 8;

  __device__ static void Multiply(const Job& job, const Share& share,
                                  float* sums) {
    int64_t inputs[kInputs] = {};
    MOE_UNROLL
    for (int i = 0; i < kInputs; ++i) {
      if (i < share.inputs)
        inputs[i] = job.plan.Index(share.first_row + i, job.by);
    }
    float d[kInputs][2] = {};
    for (int col = share.first_col + Lane() % kQuad * kVector;
         col < share.end_col; col += kStep) {
      const Vector low = Reader::Load(job.matrix, share.low, col);
      const Vector high = Reader::Load(job.matrix, share.high, col);
      MOE_UNROLL
      for (int i = 0; i < kInputs; ++i) {
        if (i >= share.inputs) continue;
        const Vector x = job.x.Load(inputs[i], col);
        d[i][0] += low.Dot(x);
        d[i][1] += high.Dot(x);
      }
    }
    MOE_UNROLL
    for (int i = 0; i < kInputs; ++i) {
      if (i >= share.inputs) continue;
      MOE_UNROLL
      for (int half = 0; half < 2; ++half) {
        float sum = d[i][half];
        sum += __shfl_xor_sync(kAllLanes, sum, 1);
        sum += __shfl_xor_sync(kAllLanes, sum, 2);
        if (Lane() % kQuad == 0) sums[SumIndex(i, Lane() / kQuad, half)] = sum;
      }
    }
  }
};

// For a whole warp: the group that is `index`-th among those with rows, or -1.
__device__ int BusyGroup(const PlanView& plan, int index) {
  for (int first = 0; first < plan.groups(); first += kWarp) {
    const int group = first + Lane();
    unsigned busy =
        __ballot_sync(kAllLanes, group < plan.groups() &&
                                     plan.Start(group) < plan.Start(group + 1));
    if (index >= __popc(busy)) {
      index -= __popc(busy);
      continue;
    }
    for (; index > 0; --index) busy &= busy - 1;
    return first + __ffs(static_cast<int>(busy)) - 1;
  }
  return -1;
}

// Adds up the warps' sums for one input and one pair, and stores the results.
__device__ void Finish(const Job& job, const float* sums, int warps, int group,
                       int64_t row, int input, int pair) {
  const int low_row = job.LowRow(pair);
  const int high_row = job.HighRow(pair);
  if (low_row >= job.hidden.cols()) return;
  float low = 0;
  float high = 0;
  for (int warp = 0; warp < warps; ++warp) {
    low += sums[warp * kTileSums + SumIndex(input, pair, 0)];
    high += sums[warp * kTileSums + SumIndex(input, pair, 1)];
  }
  if (job.bias != nullptr) {
    const float* bias = job.bias + int64_t{group} * job.matrix.rows;
    low += bias[low_row];
    if (high_row < job.matrix.rows) high += bias[high_row];
  }
  if (job.addend.present()) {
    low += job.addend.LoadOne(row, low_row);
    high += job.addend.LoadOne(row, high_row);
  }
  job.pre.StoreOne(row, low_row, low);
  job.pre.StoreOne(row, high_row, high);
  float unused = 0;
  if (job.gated) {
    job.hidden.StoreOne(
        row, low_row,
        scalar::ActivateGated(job.activation, low, high, unused, unused));
  } else {
    job.hidden.StoreOne(row, low_row,
                        scalar::Activate(job.activation, low, unused));
    job.hidden.StoreOne(row, high_row,
                        scalar::Activate(job.activation, high, unused));
  }
}

// The grid is (tiles of weights, groups that may have rows, tiles of inputs).
template <typename Tile>
__global__ void __launch_bounds__(Tile::kWarps* kWarp,
                                  kResidentWarps / Tile::kWarps)
    DirectProductKernel(Job job) {
  const int group = BusyGroup(job.plan, static_cast<int>(blockIdx.y));
  if (group < 0) return;
  const auto thread = static_cast<int>(threadIdx.x);
  const int warp = thread / kWarp;
  const int cols = job.matrix.padded_cols;
  const auto warp_cols =
      static_cast<int>(RoundUp(CeilDiv(cols, Tile::kWarps), kStep));
  Share share{
      .low = job.Weights(group, job.LowRow(Lane() / kQuad)),
      .high = job.Weights(group, job.HighRow(Lane() / kQuad)),
      .first_row = job.plan.Start(group) + int64_t{blockIdx.z} * kInputs,
      .first_col = warp * warp_cols,
      .end_col = (warp + 1) * warp_cols < cols ? (warp + 1) * warp_cols : cols};
  auto* sums = SharedMemory<float>();
  for (const int64_t end = job.plan.Start(group + 1); share.first_row < end;
       share.first_row += int64_t{gridDim.z} * kInputs) {
    share.inputs = end - share.first_row < kInputs
                       ? static_cast<int>(end - share.first_row)
                       : kInputs;
    Tile::Multiply(job, share, sums + int64_t{warp} * kTileSums);
    __syncthreads();
    if (const int input = thread / kPairs; input < share.inputs) {
      Finish(job, sums, Tile::kWarps, group, share.first_row + input, input,
             thread % kPairs);
    }
    __syncthreads();
  }
}

}  // namespace

bool SuitsDirectProduct(const Plan& plan, const GpuMatrix& matrix) {
  // Each further tile of inputs reads the weights again, from a cache.
  constexpr int64_t kMostRowsPerGroup = int64_t{2} * kInputs;
  if (plan.rows() <= kMostRowsPerGroup * plan.groups()) {
    return std::min(plan.rows(), plan.groups()) <= kMostBlocksAcross;
  }
  // A GEMM of one narrow matrix with long rows, such as a router's, has a few
  // slow tiles and leaves most of the GPU idle.
  constexpr int64_t kLongRow = 512;
  constexpr int64_t kMostBytesReread = 128 << 20;
  const int64_t tiles = CeilDiv(plan.rows(), kInputs);
  return plan.groups() == 1 && matrix.spec().cols() >= kLongRow &&
         tiles <= kMostBlocksAcross &&
         tiles * matrix.spec().bytes() <= kMostBytesReread;
}

void DirectProduct(Context& context, const Plan& plan, ConstTensor x, By by,
                   const GpuMatrix& matrix, const Epilogue& epilogue) {
  const Job job{.plan = PlanView(plan),
                .x = Rows(x),
                .by = by,
                .matrix = matrix.view(),
                .bias = static_cast<const float*>(epilogue.bias.data),
                .addend = Rows(epilogue.addend),
                .activation = epilogue.activation,
                .gated = epilogue.gated,
                .hidden = Rows(epilogue.hidden),
                .pre = Rows(epilogue.pre)};
  const dim3 grid(
      CeilDiv(epilogue.hidden.cols, epilogue.gated ? kPairs : 2 * kPairs),
      std::min(plan.rows(), plan.groups()),
      CeilDiv(plan.rows(), plan.groups() * kInputs));
  WithReader(matrix.encoding(), [&]<typename Reader>(Reader) {
    using Tile = std::conditional_t<Reader::kProductType == DType::kBF16,
                                    TensorCoreTile<Reader>, FloatTile<Reader>>;
    Launch(context, DirectProductKernel<Tile>,
           {grid, dim3(Tile::kWarps * kWarp),
            Tile::kWarps * kTileSums * sizeof(float)},
           job);
  });
}

}  // namespace moe::cuda

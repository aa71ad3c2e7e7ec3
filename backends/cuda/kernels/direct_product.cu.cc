// A block takes 16 rows of one group's weights, and the group's inputs 8 at a
// time. Its warps divide the columns. In a warp, each four lanes read two of
// the rows straight from memory, a vector a lane.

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

constexpr int kInputs = 8;     // Of a tile,
constexpr int kMostPairs = 8;  // and its pairs of weight rows.
constexpr int kQuad = kWarp / kMostPairs;
constexpr int kStep =
    kQuad * kVector;  // The columns that a warp loads at once.
constexpr int kTileSums = kInputs * kMostPairs * 2;

constexpr int64_t kLongRow = 512;

// The least for a multiprocessor, which leaves a thread 128 registers.
[[maybe_unused]] constexpr int kResidentWarps = 16;

struct Job {
  // A pair is a gate and its up row, or else two rows `pairs` apart.
  __device__ int LowRow(int pair) const {
    return static_cast<int>(blockIdx.y) * pairs * (gated ? 1 : 2) + pair;
  }
  __device__ int HighRow(int pair) const {
    return LowRow(pair) + (gated ? matrix.rows / 2 : pairs);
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
  int pairs;  // Of a tile.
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
  return (input * kMostPairs + pair) * 2 + half;
}

// A lane's part of a product on tensor cores, with the weights as the MMA's
// wide side. The instruction wants a lane's columns in another order than
// memory has them, but the inputs are read in the same order, so the sums are
// the same.
struct TensorCoreSums {
  __device__ static int Pair() { return Lane() / kQuad; }
  // Of this lane's vector, in a step.
  __device__ static int Offset() { return Lane() % kQuad * kVector; }
  // The vectors of this lane's input.
  __device__ static const uint4* Input(const Job& job, const Share& share) {
    const int64_t row = share.first_row + (Pair() < share.inputs ? Pair() : 0);
    return reinterpret_cast<const uint4*>(
        job.x.At(job.plan.Index(row, job.by), 0));
  }

  // For a whole warp.
  __device__ void Add(uint4 low, uint4 high, uint4 x) {
    using Mma = cute::SM80_16x8x16_F32BF16BF16F32_TN;
    Mma::fma(d[0], d[1], d[2], d[3], low.x, high.x, low.y, high.y, x.x, x.y,
             d[0], d[1], d[2], d[3]);
    Mma::fma(d[0], d[1], d[2], d[3], low.z, high.z, low.w, high.w, x.z, x.w,
             d[0], d[1], d[2], d[3]);
  }

  __device__ void Store(float* sums) const {
    MOE_UNROLL
    for (int i = 0; i < 4; ++i)
      sums[SumIndex(2 * (Lane() % kQuad) + i % 2, Pair(), i / 2)] = d[i];
  }

  float d[4] = {};  // Two inputs by the low row, then by the high.
};

// A tile has its warps, its pairs, the columns of which a warp takes a
// multiple, and Multiply.

template <typename Reader>
struct TensorCoreTile {
  static constexpr int kWarps = 4;
  static constexpr int kPairs = kMostPairs;
  static constexpr int kColumns = kStep;

  __device__ static void Multiply(const Job& job, const Share& share,
                                  float* sums) {
    // Decoding takes the registers that more loads would need.
    constexpr int kInFlight = std::is_same_v<Reader, BF16Reader> ? 6 : 2;
    const uint4* input = TensorCoreSums::Input(job, share);
    TensorCoreSums total;
    for (int first = share.first_col; first < share.end_col;
         first += kInFlight * kStep) {
      uint4 low[kInFlight] = {};
      uint4 high[kInFlight] = {};
      uint4 x[kInFlight] = {};
      MOE_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const int col = first + i * kStep + TensorCoreSums::Offset();
        if (col >= share.end_col) continue;
        low[i] = Reader::LoadPacked(job.matrix, share.low, col);
        high[i] = Reader::LoadPacked(job.matrix, share.high, col);
        x[i] = input[col / kVector];
      }
      __syncwarp();
      MOE_UNROLL
      for (int i = 0; i < kInFlight; ++i) total.Add(low[i], high[i], x[i]);
    }
    total.Store(sums);
  }
};

// Multiplies by the exact codes, and scales each strip's sums in f32. The rows
// have whole steps.
template <typename Strip>
struct StripTile {
  static constexpr int kWarps = 4;
  static constexpr int kPairs = kMostPairs;
  static constexpr int kColumns = kStrip;
  static constexpr int kSteps = kStrip / kStep;

  // A lane's codes in one strip of both its rows. `cols` are left of its share.
  struct Fetched {
    __device__ void Fetch(const Job& job, const Share& share, int first) {
      cols = share.end_col - first;
      if (cols <= 0) return;
      low = Strip(job.matrix, share.low, first + TensorCoreSums::Offset());
      high = Strip(job.matrix, share.high, first + TensorCoreSums::Offset());
      MOE_UNROLL
      for (int i = 0; i < kSteps; ++i) {
        if (i * kStep >= cols) continue;
        low_codes[i] = low.Fetch(i * kStep);
        high_codes[i] = high.Fetch(i * kStep);
      }
    }

    __device__ void AddTo(TensorCoreSums& total, const uint4* input) const {
      TensorCoreSums own;
      MOE_UNROLL
      for (int i = 0; i < kSteps; ++i) {
        if (i * kStep >= cols) break;
        own.Add(low.Decode(low_codes[i], i * kStep),
                high.Decode(high_codes[i], i * kStep), input[i * kQuad]);
      }
      MOE_UNROLL
      for (int i = 0; i < 4; ++i)
        total.d[i] += own.d[i] * (i < 2 ? low.factor() : high.factor());
    }

    int cols = 0;
    Strip low;
    Strip high;
    typename Strip::Codes low_codes[kSteps] = {};
    typename Strip::Codes high_codes[kSteps] = {};
  };

  __device__ static void Multiply(const Job& job, const Share& share,
                                  float* sums) {
    const uint4* input = TensorCoreSums::Input(job, share) + Lane() % kQuad;
    TensorCoreSums total;
    for (int first = share.first_col; first < share.end_col;
         first += Strip::kInFlight * kColumns) {
      Fetched strips[Strip::kInFlight];
      MOE_UNROLL
      for (int s = 0; s < Strip::kInFlight; ++s)
        strips[s].Fetch(job, share, first + s * kColumns);
      __syncwarp();
      MOE_UNROLL
      for (int s = 0; s < Strip::kInFlight; ++s)
        strips[s].AddTo(total, input + (first + s * kColumns) / kVector);
    }
    total.Store(sums);
  }
};

// In f32. Routers take this way, and have too few rows to fill a GPU with four
// warps for each tile. With one pair, a whole warp runs along it: that makes
// eight times the blocks, each of which waits for an eighth of the loads.
template <typename Reader, int kPairCount>
struct FloatTile {
  static constexpr int kWarps = 8;
  static constexpr int kPairs = kPairCount;
  static constexpr int kLanes = kWarp / kPairs;  // Of a pair.
  static constexpr int kColumns = kLanes * kVector;

  __device__ static void Multiply(const Job& job, const Share& share,
                                  float* sums) {
    int64_t inputs[kInputs] = {};
    MOE_UNROLL
    for (int i = 0; i < kInputs; ++i) {
      if (i < share.inputs)
        inputs[i] = job.plan.Index(share.first_row + i, job.by);
    }
    float d[kInputs][2] = {};
    for (int col = share.first_col + Lane() % kLanes * kVector;
         col < share.end_col; col += kColumns) {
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
        MOE_UNROLL
        for (int distance = 1; distance < kLanes; distance *= 2)
          sum += __shfl_xor_sync(kAllLanes, sum, distance);
        if (Lane() % kLanes == 0)
          sums[SumIndex(i, Lane() / kLanes, half)] = sum;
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

// The grid is (tiles of inputs, tiles of weights, groups that may have rows).
// So the blocks that read the same weights run together, and share a cache.
template <typename Tile>
__global__ void __launch_bounds__(Tile::kWarps* kWarp,
                                  kResidentWarps / Tile::kWarps)
    DirectProductKernel(Job job) {
  const int group = BusyGroup(job.plan, static_cast<int>(blockIdx.z));
  if (group < 0) return;
  const auto thread = static_cast<int>(threadIdx.x);
  const int warp = thread / kWarp;
  const int cols = job.matrix.padded_cols;
  const auto warp_cols =
      static_cast<int>(RoundUp(CeilDiv(cols, Tile::kWarps), Tile::kColumns));
  const int pair = Lane() / (kWarp / Tile::kPairs);
  Share share{
      .low = job.Weights(group, job.LowRow(pair)),
      .high = job.Weights(group, job.HighRow(pair)),
      .first_row = job.plan.Start(group) + int64_t{blockIdx.x} * kInputs,
      .first_col = warp * warp_cols,
      .end_col = (warp + 1) * warp_cols < cols ? (warp + 1) * warp_cols : cols};
  auto* sums = SharedMemory<float>();
  for (const int64_t end = job.plan.Start(group + 1); share.first_row < end;
       share.first_row += int64_t{gridDim.x} * kInputs) {
    share.inputs = end - share.first_row < kInputs
                       ? static_cast<int>(end - share.first_row)
                       : kInputs;
    // Short rows leave the last warps no columns.
    const auto busy = static_cast<int>(CeilDiv(cols, warp_cols));
    if (warp < busy)
      Tile::Multiply(job, share, sums + int64_t{warp} * kTileSums);
    __syncthreads();
    if (const int input = thread / Tile::kPairs; input < share.inputs) {
      Finish(job, sums, busy, group, share.first_row + input, input,
             thread % Tile::kPairs);
    }
    __syncthreads();
  }
}

dim3 GridOf(const Plan& plan, const Epilogue& epilogue, int pairs) {
  return dim3(CeilDiv(plan.rows(), plan.groups() * kInputs),
              CeilDiv(epilogue.hidden.cols, epilogue.gated ? pairs : 2 * pairs),
              std::min(plan.rows(), plan.groups()));
}

template <typename Tile>
void LaunchTile(Context& context, const Plan& plan, ConstTensor x, By by,
                const GpuMatrix& matrix, const Epilogue& epilogue) {
  Launch(context, DirectProductKernel<Tile>,
         {GridOf(plan, epilogue, Tile::kPairs), dim3(Tile::kWarps * kWarp),
          Tile::kWarps * kTileSums * sizeof(float)},
         Job{.plan = PlanView(plan),
             .x = Rows(x),
             .by = by,
             .matrix = matrix.view(),
             .bias = static_cast<const float*>(epilogue.bias.data),
             .addend = Rows(epilogue.addend),
             .activation = epilogue.activation,
             .gated = epilogue.gated,
             .hidden = Rows(epilogue.hidden),
             .pre = Rows(epilogue.pre),
             .pairs = Tile::kPairs});
}

// Whether tiles of all their pairs would leave most of the GPU idle, on rows
// long enough for a warp each.
bool IsLatencyBound(const Plan& plan, const GpuMatrix& matrix,
                    const Epilogue& epilogue) {
  constexpr int64_t kFewBlocks = 32;
  const dim3 grid = GridOf(plan, epilogue, kMostPairs);
  return matrix.spec().cols() >= kLongRow &&
         int64_t{grid.x} * grid.y * grid.z <= kFewBlocks;
}

}  // namespace

bool SuitsDirectProduct(const Plan& plan, const GpuMatrix& matrix) {
  if (std::max(CeilDiv(matrix.spec().rows(), 2 * kMostPairs),
               std::min(plan.rows(), plan.groups())) > kMostBlocksAcross) {
    return false;
  }
  // Each further tile of inputs reads the weights again, from a cache.
  constexpr int64_t kMostRowsPerGroup = int64_t{2} * kInputs;
  if (plan.rows() <= kMostRowsPerGroup * plan.groups()) return true;
  // A GEMM of one narrow matrix with long rows, such as a router's, has a few
  // slow tiles and leaves most of the GPU idle. Without tensor cores a tile
  // takes about as long as reading the larger amount from the cache.
  const int64_t most_bytes_reread =
      matrix.product_type() == DType::kF32 ? 512 << 20 : 128 << 20;
  return plan.groups() == 1 && matrix.spec().cols() >= kLongRow &&
         CeilDiv(plan.rows(), kInputs) * matrix.spec().bytes() <=
             most_bytes_reread;
}

void DirectProduct(Context& context, const Plan& plan, ConstTensor x, By by,
                   const GpuMatrix& matrix, const Epilogue& epilogue) {
  WithReader(matrix.encoding(), [&]<typename Reader>(Reader) {
    const auto launch = [&]<typename Tile>(Tile) {
      LaunchTile<Tile>(context, plan, x, by, matrix, epilogue);
    };
    if constexpr (kReadsStrips<Reader>) {
      launch(StripTile<typename Reader::Strip>());
    } else if constexpr (Reader::kProductType == DType::kBF16) {
      launch(TensorCoreTile<Reader>());
    } else if (IsLatencyBound(plan, matrix, epilogue)) {
      launch(FloatTile<Reader, 1>());
    } else {
      launch(FloatTile<Reader, kMostPairs>());
    }
  });
}

}  // namespace moe::cuda
